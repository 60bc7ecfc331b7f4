"""The example ops against torch, in both forms, under torch.compile, and in a captured graph."""

import pytest

import build_farm
from tests.support import example_op_calls as examples

pytestmark = pytest.mark.gpu

FORMS = [form for form in examples.FORMS if form != "a4w4"]
GUARD = 4096


@pytest.fixture(scope="module")
def release(gpu_store):
    return build_farm.open_release("ops:gpu", gpu_store)


def pooled(torch, shape, dtype):
    """A buffer in the middle of a pool that is full of sevens, and the pool."""
    pool = torch.full((shape.numel() + 2 * GUARD,), 7, dtype=dtype, device="cuda")
    return pool[GUARD:-GUARD].view(shape), pool


@pytest.mark.parametrize("M", examples.ROWS)
@pytest.mark.parametrize("form", FORMS)
def test_both_forms_agree_with_torch_and_bit_for_bit_with_each_other(torch, release, form, M):
    name, inputs, dtype, expected = examples.example(form, M, "cuda")
    made = release.op(name)(**inputs, dtype=dtype)
    examples.assert_right(made, dtype, expected)
    out, pool = pooled(torch, expected.shape, dtype)
    assert release.op(name)(**inputs, out=out) is None
    assert torch.equal(out.view(torch.int16), made.view(torch.int16))
    assert (pool[:GUARD] == 7).all() and (pool[-GUARD:] == 7).all()


def test_the_rows_of_an_input_may_lie_apart(torch, release):
    name, inputs, dtype, expected = examples.example("a16w16-bf16", 37, "cuda")
    x = torch.cat([inputs["x"] * torch.nan, inputs["x"]], dim=1).chunk(2, dim=1)[1]
    examples.assert_right(release.op(name)(x, inputs["w"]), dtype, expected)


def test_a_wrong_buffer_is_refused_and_left_untouched(torch, release):
    name, inputs, dtype, expected = examples.example("a16w16-bf16", 37, "cuda")
    (M, N), K = expected.shape, inputs["x"].shape[1]
    pool = torch.full((4 * M * K,), 7, dtype=dtype, device="cuda")
    host = torch.full((M, N), 7, dtype=dtype)
    for change in [
        {"out": pool[: (M - 1) * N].view(M - 1, N)},
        {"out": pool[: M * N].view(M, N).view(torch.float16)},
        {"out": host},
        {"out": pool[: M * 2 * N].view(M, 2 * N)[:, :N]},
        {"out": pool[: M * N].view(N, M).T},
        {"out": pool[16 : 16 + M * N].view(M, N), "x": pool[: M * K].view(M, K)},
        {"out": host, "x": inputs["x"].cpu(), "w": inputs["w"].cpu()},
    ]:
        with pytest.raises(ValueError, match=name):
            release.op(name)(**inputs | change)
    torch.cuda.synchronize()
    assert (pool == 7).all() and (host == 7).all()


def test_the_arithmetic_of_the_mxfp4_kernel_under_the_jit(torch):
    """Triton emulates a scaled dot where the hardware has none."""
    from example_ops import gemm_a4w4_kernel

    _, inputs, dtype, expected = examples.example("a4w4", 37, "cuda")
    (padded, N), K = expected.shape, 2 * inputs["x"].shape[1]
    out, _ = pooled(torch, expected.shape, dtype)
    grid = (padded // 32 * -(-N // 32),)
    gemm_a4w4_kernel[grid](*inputs.values(), out, 37, N, K, BLOCK_M=32, BLOCK_N=32, BLOCK_K=64)
    examples.assert_right(out, dtype, expected)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_both_forms_under_torch_compile(torch, release, backend):
    from torch._inductor import config

    op = release.op("gemm_a8w8_bpreshuffle")
    allocating, in_place = build_farm.register_op(op, backend)

    @torch.compile(backend=backend, fullgraph=True)
    def both(x, w, x_scale, w_scale, out):
        in_place(x, w, x_scale, w_scale, out)
        return allocating(x, w, 2 * x_scale, w_scale, dtype=torch.float16)

    _, inputs, dtype, expected = examples.example("bpreshuffle-bf16", 37, "cuda")
    out = torch.zeros(expected.shape, dtype=dtype, device="cuda")
    with config.patch(compile_threads=1):
        doubled = both(*inputs.values(), out)
    assert torch.equal(out, op(**inputs))
    examples.assert_right(doubled, torch.float16, 2 * expected)


@pytest.mark.parametrize("registered", [False, True])
def test_both_forms_are_captured_and_replayed(torch, release, registered):
    name, inputs, dtype, expected = examples.example("a16w16-bf16-bias", 37, "cuda")
    op = release.op(name)
    allocating, in_place = build_farm.register_op(op, "captured") if registered else (op, op)
    out, _ = pooled(torch, expected.shape, dtype)
    allocating(**inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        in_place(**inputs, out=out)
        made = allocating(**inputs)
    torch.cuda.synchronize()
    assert (out == 7).all()
    inputs["x"].neg_()
    inputs["bias"].neg_()
    graph.replay()
    examples.assert_right(made, dtype, -expected)
    assert torch.equal(out, made)


def test_the_loaders_fast_path_launches_an_ops_variant_as_the_op_does(torch, release):
    name, inputs, dtype, expected = examples.example("a16w16-bf16", 37, "cuda")
    (M, N), K = expected.shape, inputs["x"].shape[1]
    kernel = release.kernel(name, BLOCK_M=16)
    # The third launch of a class is the first to take the shortcut.
    for out in torch.zeros(4, M, N, dtype=dtype, device="cuda"):
        kernel[(-(-M // 16) * -(-N // 64),)](inputs["x"], inputs["w"], None, out, M, N, K, K)
        assert torch.equal(out, release.op(name)(**inputs))
