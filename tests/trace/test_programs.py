"""Whole programs are recorded and checked with no GPU."""

import json
import sys

import pytest

from build_farm import UsageError, api
from tests.support.project import SCALE, Project

pytestmark = pytest.mark.triton

KERNELS = (
    SCALE
    + """
@triton.autotune([triton.Config({"B": 32}), triton.Config({"B": 64}), triton.Config({"B": 128})], [])
@triton.jit
def tuned(x, B: tl.constexpr):
    tl.static_assert(B < 100)
    tl.store(x + tl.arange(0, B), 1)

@triton.jit
def shared(x):
    return x + 1

def make(gain, dtype, BLOCK=16):
    GAIN = tl.constexpr(gain)
    def named(specialization): return f"made_{gain}"
    @triton.jit
    def local(x):
        return shared(x) * GAIN
    @triton.jit(do_not_specialize=["n"], repr=named)
    def made(x, n, B: tl.constexpr = BLOCK):
        tl.store(x + tl.arange(0, B), local(n).to(dtype))
    return made
"""
)
# It runs with no torch, so that the HIP stand-in can serve it too.
PROGRAM = """
import multiprocessing, subprocess, sys, threading
import ops, triton, triton.language as tl
from fake import Tensor

@triton.jit
def in_script(x):
    tl.store(x, 1)

def launch(block):
    ops.scale[(1,)](Tensor(), 5, BLOCK=block)

print("running")
in_script[(1,)](Tensor())
ops.tuned[(1,)](Tensor())
for gain in (2, 3):
    ops.make(gain, tl.float16)[(1,)](Tensor(), 16)
for kind, block in ((threading.Thread, 16), (multiprocessing.get_context("fork").Process, 32)):
    (worker := kind(target=launch, args=[block])).start(), worker.join()
subprocess.run([sys.executable, "-c", "import ops, fake; ops.scale[(1,)](fake.Tensor(), 5, BLOCK=64)"], check=True)
exec(" ".join(sys.argv[1:]))
"""
FAKE = """
class Tensor:
    dtype = "float32"
    def data_ptr(self): return 4096
    def ptr_range(self): return 4096
"""


def record(project, *command, targets=("gfx942",), to="seen.jsonl", **options):
    flags = [word for target in targets for word in ("--target", target)]
    return project.run("record", "--to", to, *flags, "--", sys.executable, *command, **options)


def check(project, code="", *flags, target="gfx942", **options):
    return project.run("check", "demo", "--target", target, *flags, "--", sys.executable, "program.py", code, **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("program"))
    project.kernels(KERNELS)
    project.write("fake.py", FAKE)
    program = project.write("program.py", PROGRAM)
    project.write("seen/all.jsonl", "")
    project.summary = record(project, "program.py", targets=("gfx942", "sm_90"), to="seen/all.jsonl").stderr
    project.manifest("- {name: seen, recording: seen/all.jsonl, generalize: false}", targets="gfx942")
    program.unlink()
    project.report = project.build()
    project.write("program.py", PROGRAM)
    return project


def test_threads_children_factories_and_every_config_are_built_from_the_recording_alone(built):
    assert (
        "On a virtual sm_90, the command launched 9 variants." in built.summary and "holds 18 variants" in built.summary
    )
    found = sorted(
        (v["kernel"].rpartition(":")[2], *v["config"].values(), v["status"]) for v in built.report["variants"]
    )
    assert [(name, *rest[:1], rest[-1]) for name, *rest in found if name != "in_script"] == [
        *[("made", 16, "built")] * 2,
        *[("scale", block, "built") for block in (16, 32, 64)],
        # Triton's autotuner would pass over a config that does not compile.
        *[("tuned", 32, "built"), ("tuned", 64, "built"), ("tuned", 128, "dropped")],
    ]


def test_a_virtual_recording_serves_the_program_exactly(built, project, hip):
    project.copied_from(built).served(PROGRAM, "--exact")
    assert {launch["digest"] for launch in hip.launches()} == {
        v["digest"] for v in built.report["variants"] if "digest" in v
    }


def test_preflight_does_not_take_a_recorded_copy_for_the_programs_kernel(built, hip):
    findings = built.json("preflight", "demo", "--python-path", "seen")["findings"]
    assert {item["status"] for item in findings if "made" in item["subject"]} == {"unchecked"}


def test_check_lists_each_miss_with_its_call_site(built):
    assert check(built, "", "--exact").stdout.endswith("No launch would miss.\n")
    code = "launch(128); launch(256); ops.make(4, tl.float16)[(1,)](Tensor(), 16)"
    done = check(built, code, "--json", expect=1)
    report = json.loads(done.stdout)
    assert [(m["kernel"], m["call_site"], m["error"]) for m in report["misses"]] == [
        ("ops:made", "<string>:1", "StaleKernelError"),
        *[("ops:scale", "program.py:11", "MissError")] * 2,
    ]
    assert not report["ok"] and "running" in done.stderr and "`BLOCK` is 128" in report["misses"][1]["message"]


def test_an_autotuned_launch_misses_once_and_only_if_no_config_is_built(built):
    code = "Tensor.dtype = 'float16'; ops.tuned[(1,)](Tensor())"
    text = check(built, code, expect=1).stdout
    assert "<string>:1  MissError: ops:tuned on gfx942 has no variant" in text and "1 launch would miss." in text
    check(built, code, "--allow", "ops")


def test_a_check_that_proves_too_little_fails(built):
    assert "It exited with 3." in check(built, "sys.exit(3)", expect=2).stdout
    assert "launched 0 variants" in built.run("check", "demo", "--target", "gfx942", "--", "true", expect=2).stdout
    assert "WrongDeviceError" in check(built, target="gfx950", expect=1).stdout


def test_a_test_suite_is_recorded_past_failed_assertions_and_endless_loops(project):
    tests = """
        import torch, build_farm.trace.stalls
        @triton.jit
        def own(x, B: tl.constexpr):
            tl.store(x + tl.arange(0, B), 1)
        def test_numbers():
            own[(1,)](x := torch.zeros(16, device="cuda"), 16)
            assert x.sum().item() == 16
        def test_waits():
            flag = torch.empty(1, device="cuda")
            while not flag.item():
                pass
        def test_spins():
            build_farm.trace.stalls.STALL_SECONDS = 0.2
            sampled = None
            while not sampled:
                sampled = torch.empty(1, device="cuda").item() if sampled is None else (lambda: 0)()
        def test_long_but_bounded():
            flag = torch.empty(1, device="cuda")
            for _ in range(10_500):
                flag.item()
            own[(1,)](flag, 32)
    """
    project.kernels(tests, "suite/test_own.py")
    done = record(
        project, "-m", "pytest", "-q", "--tb=no", "suite", expect=1, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    assert "3 failed, 1 passed" in done.stdout
    assert "It exited with 1. No kernel ran" in done.stderr and "What it launched is still recorded." in done.stderr
    assert all(f"suite/test_own.py:{line} is a loop that does not end" in done.stderr for line in (13, 18))
    project.manifest("- {name: seen, recording: seen.jsonl, generalize: false}")
    assert sorted(v["config"]["B"] for v in project.json("plan", "demo.yaml")["variants"]) == [16, 32]


def test_a_call_of_triton_compile_is_a_miss_until_it_is_recorded_and_built(built, project):
    code = "triton.compile(triton.compiler.ASTSource(in_script, {'x': '*fp32'}))"
    project.copied_from(built)
    assert "<string>:1  CompileRefusedError" in check(project, code, expect=1).stdout
    record(project, "program.py", code)
    project.manifest("- {name: seen, recording: seen.jsonl}")
    project.build()
    check(project, code)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"targets": "gfx9"}, "unknown target"),
        ({"gpu": {"device_count": 2}}, "need --target"),
        ({"targets": "sm_90", "gpu": {"device_count": 10**9}}, "from 1 to 64"),
        ({"targets": "sm_90", "gpu": {"runtime_version": "new"}}, "such as 7.0.0"),
        ({"targets": "sm_90", "gpu": {"memory": 1}}, "unknown key `memory`"),
        ({"targets": "sm_90", "native_ops": "torch.ops._C.f()"}, "`namespace::op`"),
    ],
)
def test_invalid_options_are_refused_before_the_command_runs(tmp_path, options, phrase):
    with pytest.raises(UsageError, match=phrase):
        api.record(["touch", str(tmp_path / "ran")], tmp_path / "seen.jsonl", **options)
    assert not list(tmp_path.iterdir())
