"""The suite that every toolchain's `Server` passes, on the HIP stand-in. A new one adds itself to PROGRAMS."""

import json
import shutil
import sys

import pytest

from build_farm.toolchains.flydsl.rocm import make_rocm
from build_farm.toolchains.registry import TOOLCHAINS
from tests.support.project import REPOSITORY, Project

TRITON = """
import consts, triton, triton.language as tl
from fake import Tensor

@triton.jit
def fill(x, STEP: tl.constexpr):
    tl.store(x + STEP, consts.GAIN)

def launch(step):
    fill[(1,)](Tensor(), step)

def compile_directly():
    triton.compile(triton.compiler.ASTSource(fill, {"x": "*fp16"}, {"STEP": 9}))
"""
FLYDSL = """
import consts, flydsl.compiler as flyc, flydsl.expr as fx

@flyc.kernel
def store(x: fx.Pointer, STEP: fx.Constexpr[int]):
    x[fx.thread_idx.x * STEP] = fx.Float32(consts.GAIN)

@flyc.jit
def fill(x: fx.Pointer, STEP: fx.Constexpr[int]):
    store(x, STEP).launch(grid=(1, 1, 1), block=(64, 1, 1))

def launch(step):
    fill(flyc.from_c_void_p(fx.Float32, 4096), step)

def compile_directly():
    from flydsl._mlir import ir
    from flydsl.compiler.jit_function import MlirCompiler
    with ir.Context():
        MlirCompiler.compile(ir.Module.parse("module {}"))
"""
# Each module `ops`, and the signature with which it launches `fill`.
PROGRAMS = {"triton": (TRITON, "*fp32:16:small"), "flydsl": (FLYDSL, "*fp32")}
PRELUDE = """
import build_farm, os, ops

def attempt(call, *arguments):
    try:
        call(*arguments)
    except build_farm.MissError as error:
        print(type(error).__name__, error)
"""


@pytest.fixture(scope="module", params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in PROGRAMS])
def _built(request, tmp_path_factory):
    project, (source, pointer) = Project(tmp_path_factory.mktemp(request.param)), PROGRAMS[request.param]
    project.write("ops.py", source)
    project.write("consts.py", "GAIN = 2.0")
    project.write("fake.py", (REPOSITORY / "tests/support/tensors.py").read_text())
    entry = f'- {{name: fill, kernel: "ops:fill", signature: {{x: "{pointer}"}}, matrix: {{STEP: [1, 2]}}}}\n'
    project.manifest(entry, targets="gfx950")
    project.report, project.title = project.build(), TOOLCHAINS[request.param].title
    return project


@pytest.fixture
def app(_built, project, rocm, _rocm_library, monkeypatch, tmp_path):
    (link := tmp_path / "libamdhip64.so").symlink_to(_rocm_library)  # Triton 3.6 accepts only this name.
    monkeypatch.setenv("TRITON_LIBHIP_PATH", str(link))
    shutil.copytree(_built.folder, project.folder, dirs_exist_ok=True)
    project.report, project.title = _built.report, _built.title
    return project


def test_every_server_is_in_this_suite_and_installs_without_importing_a_compiler(project):
    assert {name for name, spec in TOOLCHAINS.items() if spec.server() and spec.entry_kinds} == PROGRAMS.keys()
    script = """
        import sys
        from build_farm.api.serve import servers
        for server in filter(None, servers().values()):
            server.install()
        print(*sys.modules)
    """
    assert not {"torch", *PROGRAMS} & set(project.python(script).stdout.split())


def test_after_a_preload_a_hit_loads_nothing_and_a_miss_or_a_direct_compile_raises(app, rocm):
    body = """
print(build_farm.preload())
os.environ["STAND_IN_FORBID_LOADS"] = "1"
for step in (2, 3, 2):
    attempt(ops.launch, step)
attempt(ops.compile_directly)
print(build_farm.counts())
"""
    said = app.served(PRELUDE + body, "--miss-log", "gaps").stdout
    assert said.startswith("2\nMissError ops:fill on gfx950 has no variant for this launch in `demo`.\n  nearest  fill")
    assert "  differs  `STEP` is 3, and was built as " in said and "    configs: [{STEP: 3}]" in said
    assert "\nCompileRefusedError " in said and "hits=2, inexact_hits=0, misses=2, allowed=0" in said
    (built,) = (variant["digest"] for variant in app.report["variants"] if variant["config"]["STEP"] == 2)
    assert [launch["digest"] for launch in rocm.launches()] == [built] * 2
    assert json.loads((app.folder / "gaps").read_text().splitlines()[0])["config"] == {"STEP": 3}


@pytest.mark.slow
def test_a_permitted_compile_is_counted_and_recorded_and_the_miss_log_then_covers_it(app, rocm, tmp_path):
    body = """
for step in (1, 3, 3):
    ops.launch(step)
build_farm.activate("demo", on_miss="error", allow=["ops"])
ops.launch(4)
print(build_farm.counts())
"""
    env = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "ROCM_PATH": str(make_rocm(tmp_path / "rocm", "7.0.0"))}
    options = ["--on-miss", "compile", "--miss-log", "gaps", "--", sys.executable, app.write("p.py", PRELUDE + body)]
    done = app.run("run", "demo", *options, env=env | {"BUILD_FARM_RECORD": "seen"})
    assert "hits=1, inexact_hits=0, misses=2, allowed=1" in done.stdout and len(rocm.launches()) == 4
    assert done.stderr.count("compiling, because ops:fill on gfx950 has no variant") == 1
    seen = (app.folder / "seen").read_text().splitlines()
    assert [json.loads(line)["config"] for line in seen] == [{"STEP": 1}, {"STEP": 3}, {"STEP": 4}]
    logged = json.loads((app.folder / "gaps").read_text())
    assert logged.pop("seen")["call_site"].startswith("ops.py:")
    assert logged == json.loads(seen[1]) and seen[1] in done.stderr

    app.edit("demo.yaml", "kernels:\n", "kernels:\n- {name: gaps, recording: gaps}\n")
    app.build()
    said = app.served(PRELUDE + "ops.launch(3); print(build_farm.counts())", "--exact").stdout
    assert "hits=1, inexact_hits=0, misses=0" in said


def test_only_a_host_launcher_is_marked_as_host_code(app):
    assert {variant["host_code"] for variant in app.json("show", "demo")["variants"]} == {app.title == "FlyDSL"}


def test_a_changed_kernel_is_stale_at_launch_and_in_preflight(app, rocm):
    def preflight(expect):
        report = app.json("preflight", "demo", expect=expect)
        assert report["ok"] == (expect == 0)
        return {item["subject"]: item["status"] for item in report["findings"]}

    ready = dict.fromkeys(["GPU 0", "code objects for gfx950", app.title, "ops:fill"], "ok")
    assert preflight(0) == ready and len(rocm.calls("load")) == 2
    app.write("consts.py", "GAIN = 30.0")
    said = app.served(PRELUDE + "attempt(ops.launch, 1)").stdout
    assert said.startswith("StaleKernelError ops:fill on gfx950 is stale: its source, a helper")
    assert len(rocm.calls("load")) == 2 and not rocm.launches()
    assert preflight(1) == ready | {"ops:fill": "mismatch"}
