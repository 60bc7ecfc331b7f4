"""The loader's results are bit for bit those of Triton's JIT."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

import build_farm

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def serving(gpu_store):
    return build_farm.open_release("serving:gpu", gpu_store)


@pytest.fixture(scope="module")
def launches(gpu_store):
    return build_farm.open_release("launches:gpu", gpu_store)


@pytest.fixture
def random(torch):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16: (torch.randn(shape, device="cuda") * 20).to(dtype)


@pytest.mark.parametrize("width", [1024, 4096, 7168])
def test_rms_norm(torch, serving, random, width):
    from example_norm import rms_norm

    x, gain, out = random(37, width), random(width), random(37, width)
    serving.kernel("rms_norm", BLOCK=1 << (width - 1).bit_length())[(37,)](x, gain, out, width, width, 1e-6)
    assert torch.equal(out, rms_norm(x, gain))
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [width], gain, 1e-6))


@pytest.mark.parametrize("M", [1, 17, 256, 1000])
def test_both_gemms(torch, serving, random, M):
    import example_gemm

    N, K, tile = 528, 1040, example_gemm.tile_for(M)
    grid = example_gemm.grid_for(M, N, tile)
    x, w, out = random(M, K), random(N, K), random(M, N)
    serving.kernel("gemm", **tile)[grid](x, w, out, M, N, K)
    assert torch.equal(out, example_gemm.gemm(x, w))
    torch.testing.assert_close(out.double(), x.double() @ w.double().T, rtol=1e-2, atol=1)

    x, w, scales = x.to(torch.int8), w.to(torch.int8), (random(M).float(), random(N).float())
    serving.kernel("scaled_gemm", **tile)[grid](x, w, *scales, out, M, N, K)
    assert torch.equal(out, example_gemm.scaled_gemm(x, w, *scales, torch.bfloat16))
    torch.testing.assert_close(out.double(), x.double() @ w.double().T * torch.outer(*scales), rtol=1e-2, atol=1)


def test_gluon(torch, serving, random):
    from example_gluon import swiglu

    gate, up, out = random(5008), random(5008), random(5008)
    serving.kernel("swiglu")[(3,)](gate, up, out, 5008)
    assert torch.equal(out, swiglu(gate, up))
    torch.testing.assert_close(out.float(), torch.nn.functional.silu(gate.float()) * up, rtol=1e-2, atol=1e-3)


def test_every_scalar_type(torch, launches):
    from launch_kernels import scalars

    ours, theirs = torch.zeros(2, 16, dtype=torch.float64, device="cuda")
    values = (True, 100, -7, -300, 200, -(2**40) - 1, 2**63 + 1, 60000, 4_000_000_001, 0.3, 1e-300, 3.14159, 0.1)
    rest = (1, None, (32, (torch.full((4,), 6.5, device="cuda"), -2.5)))
    launches.kernel("scalars")[(1,)](ours, *values, *rest)
    scalars[(1,)](theirs, *values, *rest)
    assert torch.equal(ours, theirs)
    assert ours.tolist() == pytest.approx([*map(float, values), 32, -2.5, 6.5], rel=1e-2)


@pytest.mark.parametrize("entry", ["copy", "cluster", "early_start"])
def test_cooperative_cluster_and_early_launches(torch, launches, random, entry):
    x, out = random(8192, dtype=torch.float32), torch.zeros(8192, device="cuda")
    launches.kernel(entry, launch_cooperative_grid=entry == "copy")[(8,)](x, out)
    assert torch.equal(out, x)


def test_host_and_device_tensor_descriptors(torch, launches, random):
    from triton.tools.tensor_descriptor import TensorDescriptor

    x = random(96, 64, dtype=torch.float16)
    host, device = torch.zeros_like(x), torch.zeros_like(x)
    launches.kernel("from_descriptor")[(3,)](TensorDescriptor.from_tensor(x, [32, 64]), host)
    launches.kernel("makes_descriptor")[(3,)](x, device, 96)
    assert torch.equal(host, x) and torch.equal(device, x)


def test_graph_capture_follows_torchs_stream_and_threads_get_a_context(torch, launches, random):
    x, out = random(128, 128, dtype=torch.float32), torch.zeros(128, 128, device="cuda")
    transpose = launches.kernel("transpose")[(1,)]
    with ThreadPoolExecutor(1) as fresh_thread:
        fresh_thread.submit(transpose, x, out).result()
    assert torch.equal(out, x.T)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        transpose(x, out)
    x.add_(1)
    graph.replay()
    assert torch.equal(out, x.T)


def test_host_memory_is_refused_unless_it_is_pinned(torch, launches):
    copy, out = launches.kernel("copy", launch_cooperative_grid=False)[(1,)], torch.zeros(1024, device="cuda")
    with pytest.raises(build_farm.ArgumentError, match="cannot be reached"):
        copy(torch.ones(1024), out)
    pinned = torch.ones(1024).pin_memory()
    copy(pinned, out)
    assert out.sum() == 1024


@pytest.mark.skipif(not find_spec("cupy"), reason="needs a GPU and CuPy")
def test_cupy_arrays_and_raw_pointers_need_neither_torch_nor_triton(project, gpu_store):
    script = """
        import sys, cupy, numpy, build_farm
        copy = build_farm.open_release("launches:gpu", sys.argv[1]).kernel("copy", launch_cooperative_grid=False)
        x, out = cupy.asarray(numpy.arange(2048, dtype="f4")), cupy.asarray(numpy.zeros(2048, "f4"))
        stream = cupy.cuda.Stream()
        copy[(2,)](x, out.data.ptr, stream=stream)
        stream.synchronize()
        print(int(out.get().sum()), "torch" in sys.modules, "triton" in sys.modules)
    """
    assert project.python(script, gpu_store).stdout.split() == [str(2047 * 1024), "False", "False"]
