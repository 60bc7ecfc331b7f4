import pytest

from tests.support.project import REPOSITORY, SCALE, Project

KERNELS = """
import consts

@triton.jit
def reads(x):
    tl.store(x, consts.GAIN)

@triton.jit
def absent(x):
    tl.store(x, 0)

def by_block(configs, named, **keywords):
    return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

def time_it(call, quantiles):
    call()
    TIMED.append(None)
    return [-len(TIMED)] * 3  # The last one wins.

TIMED = []
CONFIGS = [triton.Config({"BLOCK": block}, num_warps=block // 32) for block in (32, 64, 128, 256)]

@triton.autotune(CONFIGS, ["n"], {"early_config_prune": by_block}, do_bench=time_it)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def tuned(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), n + EVEN)
"""
ENTRIES = """
- name: scale
  kernel: ops:scale
  signature: {x: "*fp32:16:small", n: i32}
  matrix: {BLOCK: [64, 128]}
- {name: wide, kernel: "ops:scale", signature: {x: "*fp32:16", n: "i32:16"}, configs: {BLOCK: 256}}
- {name: reads, kernel: "ops:reads", signature: {x: "*fp32:16:small"}}
- name: tuned
  kernel: ops:tuned
  signature: [{x: "*fp32:16:small", n: i32}, {x: "*fp32:small", n: i32}]
  configs: {EVEN: true}
  exclude: [{BLOCK: 256}, {BLOCK: 128, x: "*fp32:small"}]
  winners: [{when: {n: 2048}, config: {BLOCK: 32}}, {when: {n: 4096, x: fp32}, config: {BLOCK: 128}}]
"""


@pytest.fixture(scope="session")
def _library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("served"))
    project.kernels(SCALE + KERNELS)
    project.write("consts.py", "GAIN = 2")
    project.write("fake.py", (REPOSITORY / "tests/support/tensors.py").read_text())
    project.manifest(ENTRIES, targets="gfx942, sm_90")
    project.report = project.build()
    return project


@pytest.fixture
def library(_library, project, hip):
    """A built project on the HIP stand-in. Its scripts need no torch: they take `Tensor` from `fake`."""
    return project.copied_from(_library)
