"""The C++ examples against torch, and what a kernel receives for each type of argument."""

import json

import pytest

import build_farm
from build_farm import api
from build_farm.model.errors import ArgumentError
from tests.support.argument_types import NUMBERS, RECEIVED, Pair

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def release(gpu_store):
    return build_farm.open_release("cpp:gpu", gpu_store)


def operands(torch, M, N, K):
    torch.manual_seed(0)
    x, w = (torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in (M, N))
    return x, w, x.double() @ w.double().T


@pytest.mark.parametrize("threads", [256, 1024])
@pytest.mark.parametrize(("name", "dtype"), [("float", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")])
def test_rms_norm_agrees_with_torch(torch, release, name, dtype, threads):
    kernel = release.kernel("rms_norm", T=name, THREADS=threads)
    for width, epsilon in ((7, 1e-6), (1000, 2), (7168, 1e-6)):
        x, gain = (torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in ((37, width), (width,)))
        kernel[37](x, gain, out := torch.zeros_like(x), width, epsilon)
        expected = torch.nn.functional.rms_norm(x.double(), [width], gain.double(), epsilon)
        torch.testing.assert_close(out, expected.to(out.dtype))
    with pytest.raises(ArgumentError, match=r"not a tensor of torch\.float64"):
        kernel[37](x.double(), gain, out, width, epsilon)


@pytest.mark.parametrize(("rows", "columns"), [(16, 32), (32, 128)])
def test_each_tile_of_the_gemm_agrees_with_torch(torch, release, rows, columns):
    M, N, K = 37, 203, 96
    x, w, expected = operands(torch, M, N, K)
    out = torch.full((M + 1, N), 7, device="cuda", dtype=torch.bfloat16)
    release.kernel("gemm_tiles", BLOCK_M=rows)[-(-M // rows) * -(-N // columns)](x, w, out, M=M, N=N, K=K)
    torch.testing.assert_close(out[:M].double(), expected, rtol=1e-2, atol=1e-2)
    assert (out[M] == 7).all()


@pytest.mark.parametrize("M", [0, 1, 5, 63, 64, 256])
def test_the_op_agrees_with_torch_whichever_kernel_its_row_chooses(torch, release, M):
    x, w, expected = operands(torch, M, 2112, 7168)
    torch.testing.assert_close(release.op("gemm")(x, w).double(), expected, rtol=1e-2, atol=1e-2)


def test_a_cpp_kernel_is_captured_in_a_graph(torch, release):
    x, w, expected = operands(torch, 5, 64, 64)
    out = release.op("gemm")(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        release.op("gemm")(x, w, out=out)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(out.double(), -expected, rtol=1e-2, atol=1e-2)


def assert_every_type_arrives(torch, kernel):
    seen, floats = torch.zeros(17, device="cuda", dtype=torch.float64), torch.full((1,), 9.0, device="cuda")
    kernel[1](seen, *NUMBERS.values(), Pair(b"p", 0.25), floats, None)
    assert seen.tolist() == [*RECEIVED.values(), 0.25, 9, 1]


def test_the_kernel_receives_each_argument_in_its_own_type(torch, gpu_store):
    assert_every_type_arrives(torch, build_farm.open_release("argument-types:gpu", gpu_store).kernel("types"))


def test_a_prebuilt_cubin_converts_by_its_declared_signature(torch, gpu_store, tmp_path):
    (shard,) = api.export("argument-types:gpu", tmp_path, store=gpu_store).shards
    launch = shard.variants[0].built.launch
    entry = {
        "name": "a",
        "objects": "*.cubin",
        "signature": dict(zip(launch.names, launch.types, strict=True)),
        "block": 1,
    }
    manifest = {"version": 1, "name": "files", "targets": ["sm_90"], "kernels": [entry]}
    (tmp_path / "files.yaml").write_text(json.dumps(manifest))
    assert not api.build(tmp_path / "files.yaml", store=tmp_path / "store").failures
    assert_every_type_arrives(torch, build_farm.open_release("files", tmp_path / "store").kernel("a:every_type<float>"))
