"""A launch plan does exactly what the matcher and the general path would, with either executor."""

import gc
import importlib.util
import threading
import weakref

import pytest

import build_farm
from build_farm.runtime import plans
from tests.support.project import REPOSITORY, Project
from tests.support.sample_op import MANIFEST, write_sample
from tests.support.tensors import Tensor

KERNELS = """
GAIN = tl.constexpr(2)

@triton.jit
def fill(x, n, value, BLOCK: tl.constexpr, AS: tl.constexpr = tl.float32):
    tl.store(x + tl.arange(0, BLOCK) + n, tl.cast(value * GAIN, AS))

tuned = triton.heuristics({"num_warps": lambda args: 4})(
    triton.autotune([triton.Config({"BLOCK": 8}, num_warps=None, num_stages=None)], ["n"])(fill)
)
"""
ENTRIES = """\
kernels:
  - name: fill
    kernel: ops:fill
    signature:
      - {x: "*fp32:16:small", n: "i32:16", value: fp32}
      - {x: "*fp32:16:small", n: 1, value: fp32}
      - {x: "*fp32:16:small", n: i32, value: 2.0}
      - {x: "*fp32:16:small", n: i8, value: fp64}
      - {x: "*fp32:large", n: i32, value: fp32}
      - {x: "*fp32:large", n: i64, value: fp32}
    configs: [{BLOCK: 8, AS: tl.float16}]
  - name: others
    kernel: ops:fill
    signature: {x: "*fp32:large", n: i32, value: fp32}
    configs: [{BLOCK: 16, AS: tl.float16}, {BLOCK: 8}, {BLOCK: 8, AS: tl.float16, num_warps: 2}]
  - {name: axpy, source: axpy.hip, function: axpy, block: 64, configs: {BLOCK: 2}}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("plans"))
    write_sample(project)
    project.write("demo.yaml", MANIFEST.replace("[gfx942]", "[gfx942, sm_90]") + ENTRIES)
    project.write("ops.py", (project.folder / "ops.py").read_text() + KERNELS)
    project.write("axpy.hip", 'extern "C" __global__ void axpy(float *x, int n, float value) { x[n] *= value; }')
    project.build()
    return project


@pytest.fixture(params=["c", "python"])
def executor(request, monkeypatch):
    if request.param == "c" and not importlib.util.find_spec("build_farm.runtime.plans.c_executor"):
        pytest.skip("needs the executor in C: install the package with a C compiler at hand")
    monkeypatch.setenv("BUILD_FARM_EXECUTOR", request.param)
    plans.executor_module.cache_clear()
    assert plans.executor_module().__name__.endswith(f".{request.param}_executor")
    yield
    plans.executor_module.cache_clear()


@pytest.mark.parametrize("vendor", ["hip", pytest.param("cuda", marks=pytest.mark.slow)])
def test_no_call_can_tell_a_plan_from_the_matcher(library, executor, request, vendor):
    request.getfixturevalue(vendor)
    script = (REPOSITORY / "tests/support/plan_walks.py").read_text()
    said = library.python(script, env={"STAND_IN_NO_HOST_MEMORY": "1"}).stdout
    planned = {name: int(count) for name, count in map(str.split, said.splitlines())}
    assert planned.keys() == {"loader", "c++", "op", "served", "tuned"} and min(planned.values()) > 100, planned


def test_threads_share_plans_and_a_kernel_is_freed(library, executor, hip):
    def launches(launch, n):
        for _ in range(50):
            launch(Tensor(), n, 0.5)

    kernel = build_farm.open_release("demo", library.store).kernel("axpy")
    threads = [threading.Thread(target=launches, args=(kernel[n], n)) for n in range(1, 5)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    sizes = [(launch["grid"][0], bytes.fromhex(launch["arguments"])[8]) for launch in hip.calls("launch")]
    assert sorted(sizes) == [(n, n) for n in range(1, 5) for _ in range(50)]

    freed = weakref.ref(kernel)
    del kernel, threads
    gc.collect()
    assert freed() is None


def test_an_interrupt_in_a_grid_function_is_not_taken_for_a_mismatch(library, executor, hip):
    def interrupted(meta):
        calls.append(meta["n"])
        raise KeyboardInterrupt

    kernel, calls = build_farm.open_release("demo", library.store).kernel("axpy"), []
    for _ in range(2):
        kernel[1](Tensor(), 3, 0.5)
    with pytest.raises(KeyboardInterrupt):
        kernel[interrupted](Tensor(), 4, 0.5)
    assert calls == [4]
