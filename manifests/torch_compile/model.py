"""A small model under torch.compile. It prints a hash of its results, which a served run must repeat."""

import argparse
import hashlib

import torch
from torch import nn

WIDTH, VOCABULARY = 256, 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 8 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * value)


def make_model(device):
    torch.manual_seed(0)
    embedding = nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)
    layers = [embedding, Block(), Block(), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)]
    return nn.Sequential(*layers).to(device, torch.bfloat16)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="default", help="torch.compile's")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--lengths", type=int, nargs="+", default=[64, 64, 64])
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    model, results = make_model(options.device), hashlib.sha256()
    compiled = torch.compile(model, mode=options.mode, dynamic=options.dynamic)
    for length in options.lengths:
        with torch.set_grad_enabled(options.backward):
            outputs = [compiled(torch.arange(length, device=options.device))]
        if options.backward:
            outputs += torch.autograd.grad(outputs[0].sum(), [p for p in model.parameters() if p.requires_grad])
        for output in outputs:
            results.update(bytes(output.detach().cpu().view(torch.uint8).flatten().tolist()))
    print(results.hexdigest())


if __name__ == "__main__":
    main()
