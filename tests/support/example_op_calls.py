"""Inputs for the ops of manifests/ops.yaml, each with what torch makes of them in float64, all on the CPU."""

import torch

# N and K are no multiples of a tile where the contract allows that.
N, BATCH = 208, 3
ROWS = (1, 37, 256)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def _scales(*shape):
    return torch.rand(shape) / 64 + 1 / 128


def gemm_a16w16(M, dtype=torch.bfloat16, bias=False):
    inputs = {"x": torch.randn(M, 336).to(dtype), "w": torch.randn(N, 336).to(dtype)}
    inputs |= {"bias": (8 * torch.randn(N)).to(dtype)} if bias else {}
    return inputs, dtype, inputs["x"].double() @ inputs["w"].double().T + (inputs["bias"].double() if bias else 0)


def batched_gemm_a8w8(M):
    x, w = (torch.randint(-128, 128, (BATCH, rows, 336), dtype=torch.int8) for rows in (M, N))
    x_scale, w_scale = _scales(BATCH, M), _scales(BATCH, N)
    expected = x.double() @ w.double().mT * x_scale[:, :, None] * w_scale[:, None, :]
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}, torch.bfloat16, expected


def gemm_a8w8_bpreshuffle(M, dtype=torch.bfloat16):
    from example_ops import preshuffle

    # Small whole numbers, whose products every matrix unit adds up exactly.
    x, w = (torch.randint(-4, 5, (rows, 384)).float() for rows in (M, N))
    x_scale, w_scale = 64 * _scales(M), 64 * _scales(N)
    expected = x.double() @ w.double().T * x_scale[:, None] * w_scale[None, :]
    x, w = x.to(torch.float8_e4m3fn), preshuffle(w).to(torch.float8_e4m3fn)
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}, dtype, expected


def gemm_a4w4(M):
    def widened(packed, scale):
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).long()
        values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float64)[codes]
        return values * (2 ** (scale.double() - 127)).repeat_interleave(32, dim=1)

    x, w = (torch.randint(0, 256, (rows, 512 // 2), dtype=torch.uint8) for rows in (M, N))
    x_scale, w_scale = (torch.randint(125, 129, (rows, 512 // 32), dtype=torch.uint8) for rows in (M, N))
    expected = torch.nn.functional.pad(widened(x, x_scale) @ widened(w, w_scale).T, (0, 0, 0, -M % 32))
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale}, torch.bfloat16, expected


FORMS = {
    "a16w16-bf16": (gemm_a16w16, {}),
    "a16w16-bf16-bias": (gemm_a16w16, {"bias": True}),
    "a16w16-fp16": (gemm_a16w16, {"dtype": torch.float16}),
    "a16w16-fp16-bias": (gemm_a16w16, {"dtype": torch.float16, "bias": True}),
    "batched": (batched_gemm_a8w8, {}),
    "bpreshuffle-bf16": (gemm_a8w8_bpreshuffle, {}),
    "bpreshuffle-fp16": (gemm_a8w8_bpreshuffle, {"dtype": torch.float16}),
    "a4w4": (gemm_a4w4, {}),
}


def example(form, M, device="cpu"):
    """The op's name, its inputs, the result's dtype, and the expected result."""
    torch.manual_seed(M)
    make, options = FORMS[form]
    inputs, dtype, expected = make(M, **options)
    return make.__name__, {name: tensor.to(device) for name, tensor in inputs.items()}, dtype, expected


def assert_right(result, dtype, expected):
    """To within the result's last place."""
    assert result.dtype == dtype
    torch.testing.assert_close(result.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=2e-3)
