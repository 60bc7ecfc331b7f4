"""Compiler settings count at the moment of the launch: in a trace, a recording, the build and serving."""

import sys

import pytest

from tests.support.project import REPOSITORY, Project

pytestmark = pytest.mark.triton

KERNELS = """
@triton.jit
def square(x):
    i = tl.arange(0, 32)
    at = x + i[:, None] * 32 + i[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))

@triton.jit
def step(x):
    at = x + tl.arange(0, 64)
    tl.device_assert(tl.load(at) >= 0)
    tl.store(at, tl.load(at) * 3 + 1)

@triton.constexpr_function
def gain():
    import os
    return int(os.environ.get("GAIN", 2))

@triton.jit
def amplify(x):
    tl.store(x, gain())

def host(x):
    kernels = [square[(1,)](x), step[(1,)](x)]
    with triton.knobs.language.scope():
        triton.knobs.language.fp32_default = "ieee"
        kernels.append(square[(1,)](x))
    with triton.knobs.amd.scope():
        triton.knobs.amd.use_buffer_ops = False
        kernels.append(step[(1,)](x))
    return kernels
"""
ENTRIES = """
- {name: host, call: "ops:host", args: ["fp32[1024]"]}
- {name: amplify, kernel: "ops:amplify", signature: {x: "*fp32:16:small"}}
"""
PRELUDE = """
import hashlib, os, build_farm, ops, triton
from fake import Tensor

def show(kernel):
    print("sha256:" + hashlib.sha256(kernel.asm["hsaco"]).hexdigest())

def attempt(kernel):
    try:
        kernel[(1,)](Tensor())
        print(build_farm.counts())
    except build_farm.BuildFarmError as error:
        print(type(error).__name__, error)
"""
HOST = PRELUDE + "for kernel in ops.host(Tensor()):\n    show(kernel)\n"


@pytest.fixture(scope="module")
def _traced(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("settings"))
    project.kernels(KERNELS)
    project.write("fake.py", (REPOSITORY / "tests/support/tensors.py").read_text())
    project.manifest(ENTRIES)
    project.report = project.build()
    return project


@pytest.fixture
def traced(_traced, project, hip):
    return project.copied_from(_traced)


def test_a_trace_and_a_recording_both_serve_each_launch_the_code_of_its_settings(traced):
    from_trace = traced.served(HOST, "--exact").stdout.split()
    assert len(set(from_trace)) == 4

    # The JIT keeps what it compiled first, whatever the settings are later, so each launch starts with none.
    fresh = """
import triton_on_stand_in
triton_on_stand_in.install()
for jit in (ops.square, ops.step):
    jit.add_pre_run_hook(lambda *arguments, jit=jit, **keywords: jit.device_caches.clear())
"""
    program = traced.write("program.py", HOST.replace("for kernel in ops", fresh + "for kernel in ops"))
    env = {
        "TRITON_CACHE_DIR": str(traced.folder / "jit"),
        "TRITON_ALWAYS_COMPILE": "1",
        "TRITON_DISABLE_LINE_INFO": "1",
    }
    env["PYTHONPATH"] = str(REPOSITORY / "tests/support")
    assert (
        traced.run("record", "--to", "seen.jsonl", "--", sys.executable, program, env=env).stdout.split() == from_trace
    )
    traced.manifest("- {name: seen, recording: seen.jsonl}")
    traced.build()
    assert traced.served(HOST, "--exact").stdout.split() == from_trace


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("triton.knobs.language.fp32_default = 'bf16x3'", "the setting `TRITON_F32_DEFAULT` is bf16x3"),
        ("os.environ['TRITON_F32_DEFAULT'] = 'bf16x3'", 'env: {TRITON_F32_DEFAULT: "bf16x3"}'),
        ("os.environ['DISABLE_LLVM_OPT'] = '1'", "the setting `DISABLE_LLVM_OPT` is 1, and was built as the default"),
        ("triton.knobs.runtime.debug = True", "the setting `TRITON_DEBUG` sets `debug`"),
        ("triton.knobs.language.default_fp_fusion = False", "`enable_fp_fusion` is False"),
        ("triton._C.libtriton.llvm.optimize_module = lambda *a: None; os.putenv('X', '')", "llvm optimize_module"),
        ("triton.knobs.runtime.add_stages_inspection_hook = lambda *a: None", "`add_stages_inspection_hook`"),
    ],
)
def test_a_setting_that_may_change_the_numerics_is_a_miss_even_after_a_hit(traced, change, named):
    said = traced.served(f"{PRELUDE}attempt(ops.square)\n{change}\nattempt(ops.square)\n").stdout
    assert said.startswith("Counts(hits=1, inexact_hits=0, misses=0, allowed=0)\nMissError ")
    assert named in said


def test_a_miss_for_want_of_the_manifests_env_says_to_set_the_variable(traced):
    program, advice = PRELUDE + "attempt(ops.square)", "every variant was built with `TRITON_F32_DEFAULT` set"
    entry = '- {name: square, kernel: "ops:square", signature: {x: "*fp32:16:small"}}'
    traced.manifest(entry, top="env: {TRITON_F32_DEFAULT: ieee}\n")
    traced.build()
    assert advice in traced.served(program).stdout
    assert "hits=1," in traced.served(program, env={"TRITON_F32_DEFAULT": "ieee"}).stdout


def test_a_setting_that_changes_only_the_speed_is_never_an_exact_hit(traced):
    program, env = PRELUDE + "attempt(ops.square)", {"AMDGCN_USE_BUFFER_OPS": "0", "MLIR_ENABLE_TIMING": "1"}
    assert "hits=0, inexact_hits=1" in traced.served(program, env=env).stdout
    assert "the setting `AMDGCN_USE_BUFFER_OPS` is 0" in traced.served(program, "--exact", env=env).stdout


def test_a_kernel_whose_identity_has_a_gap_is_reported_and_served_only_with_the_same_ir(traced):
    (warning,) = traced.report["warnings"]
    assert "identity of amplify is incomplete" in warning["cause"] and "`os`" in warning["cause"]
    program = PRELUDE + "attempt(ops.amplify)"
    assert "hits=1" in traced.served(program, "--exact", env={"GAIN": "2"}).stdout
    assert traced.served(program, env={"GAIN": "3"}).stdout.startswith(
        "StaleKernelError ops:amplify on gfx942 is stale"
    )


def test_watching_the_compiler_does_not_keep_it_alive_at_exit(library):
    # torch keeps each custom op, and so the kernels that it launches, until after Python has ended.
    script = """
        import ctypes, ops, fake
        ops.reads[(1,)](fake.Tensor())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(ops.reads))
    """
    assert "leaked" not in library.served(script).stderr
