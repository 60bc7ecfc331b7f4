"""Launch plans on real tensors, which the executor in C reads through DLPack."""

import sys

import pytest

pytestmark = pytest.mark.gpu

PROGRAM = """
import sys, torch, build_farm
from benchmarks.launched import small
from build_farm.runtime import launcher, plans

assert plans.executor_module().__name__.endswith(f".{sys.argv[2]}_executor")
build_farm.activate("launch:gpu", sys.argv[1])
kernel = build_farm.open_release("launch:gpu", sys.argv[1]).kernel("small:small")
op = build_farm.open_release("ops:gpu", sys.argv[1]).op("gemm_a16w16")
x, w = (torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (8, 64))
ways = [lambda *args: small[lambda meta: (2,)](*args, BLOCK=64), lambda *args: kernel[(2,)](*args)]
sources = [torch.randn(256, device="cuda")[8:], torch.nn.Parameter(torch.randn(128, device="cuda"))]

def everything():
    outs = [torch.zeros(128, device="cuda") for _ in range(4)]
    for out, (way, source) in zip(outs, ((way, source) for way in ways for source in sources)):
        way(source, out, 112)
    op(x, w, out=(product := torch.zeros(8, 64, device="cuda", dtype=torch.bfloat16)))
    return [*outs, product, op(x, w)]

expected = everything()
assert torch.equal(expected[0][:112], sources[0][:112]) and not expected[0][112:].any()
for _ in range(8):
    everything()
general, launcher.Launcher.__call__ = launcher.Launcher.__call__, None
assert all(map(torch.equal, everything(), expected))
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    captured = everything()
graph.replay()
assert all(map(torch.equal, captured, expected))

launcher.Launcher.__call__ = general
refused = [lambda way=way: way(torch.zeros(128), sources[0], 112) for way in ways]
refused += [lambda: ways[0](sources[0][1:], sources[1], 112), lambda: op(x, w.T), lambda: op(x, w, out=x)]
for call in refused:
    try:
        call()
    except build_farm.LaunchError:
        print("refused")
"""


@pytest.mark.parametrize("executor", ["c", "python"])
def test_plans_give_the_general_paths_results_also_in_a_graph(project, gpu_store, executor):
    env = {"BUILD_FARM_EXECUTOR": executor, "PYTHONPATH": ":".join(sys.path)}
    assert project.python(PROGRAM, gpu_store, executor, env=env).stdout == "refused\n" * 5
