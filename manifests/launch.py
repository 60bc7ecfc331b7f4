"""Launch each kernel of serving.yaml from the store, with no compiler, and compare it with torch."""

import argparse

import torch

import build_farm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda", help="where torch puts the tensors")
device = parser.parse_args().device

release = build_farm.open_release("serving")
M, N, K = 16, 256, 1024
x, w, gain = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((M, K), (N, K), (K,)))


def compare(name, got, expected):
    error = (got.float() - expected).abs().max() / expected.abs().max()
    print(f"{name:<12} largest error, relative to the largest value: {error:.4f}")


normed = torch.empty_like(x)
release.kernel("rms_norm", BLOCK=1024)[(M,)](x, gain, normed, K, K, 1e-6)
compare("rms_norm", normed, torch.nn.functional.rms_norm(x.float(), [K], gain.float(), 1e-6))

gate = x.new_empty(M, N)
release.kernel("gemm", BLOCK_M=16)[(N // 64,)](x, w, gate, M, N, K)
compare("gemm", gate, x.float() @ w.float().T)

up, x8, w8 = x.new_empty(M, N), (x * 20).to(torch.int8), (w * 20).to(torch.int8)
scales = torch.full((M,), 0.05, device=device), torch.full((N,), 0.05, device=device)
release.kernel("scaled_gemm", BLOCK_M=16)[(N // 64,)](x8, w8, *scales, up, M, N, K)
compare("scaled_gemm", up, x8.float() @ w8.float().T * 0.05**2)

out = torch.empty_like(up)
release.kernel("swiglu")[(M * N // 2048,)](gate, up, out, M * N)
compare("swiglu", out, torch.nn.functional.silu(gate.float()) * up.float())
