"""Our examples, and liger-kernel's ops forward and backward. It knows nothing of build-farm."""

import sys

import example_gemm
import example_gluon
import example_norm
import torch

if sys.argv[1] == "cpu":
    # On the stand-in driver the tensors are the host's, and liger-kernel still asks torch about the GPU.
    torch.version.hip = "6.3"

from liger_kernel import ops


def main(device):
    torch.manual_seed(0)
    results = {}

    def random(*shape, dtype=torch.bfloat16, grad=True):
        return torch.randn(shape).to(device, dtype).requires_grad_(grad)

    def both_ways(name, function, *arguments):
        outputs = function.apply(*arguments)
        outputs = [out for out in (outputs if isinstance(outputs, tuple) else [outputs]) if out is not None]
        results[name] = [out.detach().clone() for out in outputs]
        outputs = [out for out in outputs if out.requires_grad]
        torch.autograd.backward(outputs, [torch.randn(out.shape).to(out) for out in outputs])
        results[name] += [a.grad for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]

    def log_odds():
        return torch.randn(37, 512).log_softmax(-1).to(device)

    both_ways("rms_norm", ops.LigerRMSNormFunction, random(37, 1024), random(1024), 1e-6)
    both_ways("layer_norm", ops.LigerLayerNormFunction, random(37, 1024), random(1024), random(1024), 1e-6)
    both_ways("swiglu", ops.LigerSiLUMulFunction, random(37, 1024), random(37, 1024))
    both_ways("geglu", ops.LigerGELUMulFunction, random(37, 1024), random(37, 1024))
    angles = [random(1, 17, 64, grad=False) for _ in range(2)]
    both_ways("rope", ops.LigerRopeFunction, random(2, 8, 17, 64), random(2, 2, 17, 64), *angles)
    labels = torch.randint(512, (37,)).to(device)
    both_ways("cross_entropy", ops.LigerCrossEntropyFunction, random(37, 512), labels, None)
    both_ways("kl_div", ops.LigerKLDivLossFunction, log_odds().requires_grad_(), log_odds().exp())
    both_ways("jsd", ops.LigerJSDFunction, log_odds().requires_grad_(), log_odds())
    both_ways("softmax", ops.LigerSoftmaxFunction, random(37, 1000))
    both_ways("group_norm", ops.LigerGroupNormFunction, random(2, 8, 96), random(8), random(8), 8, 2, 1e-6)

    x, w = random(17, 1024, grad=False), random(256, 1024, grad=False)
    scales = [random(n, dtype=torch.float32, grad=False) for n in (17, 256)]
    results["examples"] = [
        example_norm.rms_norm(x, w[0]),
        example_gemm.gemm(x, w),
        example_gemm.scaled_gemm((x * 20).to(torch.int8), (w * 20).to(torch.int8), *scales, torch.bfloat16),
        example_gluon.swiglu(w, w),
    ]
    return results


if __name__ == "__main__":
    torch.save({name: [t.cpu() for t in tensors] for name, tensors in main(sys.argv[1]).items()}, sys.argv[2])
