"""On a GPU: the results and the kernel times of general and dynamic variants, beside the JIT's.

Build the manifest for this GPU first. Each of its entries gives the shape to time under `x-timed`, and under `x-random`
the least and the greatest value of each size that is drawn.
"""

import argparse
import os
import random
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
import yaml

import build_farm
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import import_object

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
Entry = dict[str, Any]


def call(entry: Entry, sizes: dict[str, int], rng: random.Random | None = None) -> Callable[[], torch.Tensor]:
    """With `rng`, each tensor is unaligned half of the time."""

    def operand(text: object) -> object:
        if not (match := re.fullmatch(r"(\w+)\[(.*)\]", str(text))):
            return text
        shape = torch.Size(int(sizes.get(size, size)) for size in match[2].split(", "))
        offset = rng.randrange(2) if rng else 0
        return torch.randn(shape.numel() + offset, device="cuda").to(DTYPES[match[1]])[offset:].view(shape)

    return partial(import_object(entry["call"]), *map(operand, entry["args"]))


def drawn(entry: Entry, seed: int, count: int) -> Iterator[torch.Tensor]:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(count):
        yield call(entry, {name: rng.randint(*ends) for name, ends in entry["x-random"].items()}, rng)()


def results(entries: list[Entry], activate: Callable[[], None], seed: int, count: int) -> None:
    expected = [list(drawn(entry, seed, count)) for entry in entries]
    activate()
    for entry, of_jit in zip(entries, expected, strict=True):
        pairs = list(zip(drawn(entry, seed, count), of_jit, strict=True))
        worst = max(float((ours.float() - jit.float()).abs().max() / jit.float().abs().max()) for ours, jit in pairs)
        same = sum(torch.equal(ours, jit) for ours, jit in pairs)
        print(f"{entry['name']}: {same} of {count} have the JIT's bits; the worst error is {worst:.1e} of the peak")
    print(build_farm.counts())


def captured(run: Callable[[], torch.Tensor]) -> torch.cuda.CUDAGraph:
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):
            run()
    return graph


def times(entries: list[Entry], activate: Callable[[], None]) -> None:
    calls = {entry["name"]: call(entry, entry["x-timed"]) for entry in entries}
    graphs = {name: {"JIT": captured(run)} for name, run in calls.items()}
    activate()
    from build_farm.toolchains.triton.serve.index import Index

    # These inputs would take the closest variant, so each kind is made the only one in turn.
    matches = Index.matches
    for kind in (None, "layout", "none"):
        Index.matches = lambda *given, kind=kind: (m for m in matches(*given) if m.variant.origins[0].general == kind)
        SESSION.policy = msgspec.structs.replace(SESSION.policy)  # Under a new policy, each launch is routed again.
        for name, run in calls.items():
            try:
                graphs[name][kind or "listed"] = captured(run)
            except build_farm.MissError:
                print(f"{name} has no `{kind}` variant apart from the others")
    for name, by_kind in graphs.items():
        spans: dict[str, list[float]] = {kind: [] for kind in by_kind}
        for _ in range(40):
            for kind, graph in by_kind.items():
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                graph.replay()
                end.record()
                end.synchronize()
                spans[kind].append(start.elapsed_time(end) * 1000 / 20)
        jit, *others = map(statistics.median, spans.values())
        ratios = ", ".join(f"{kind} {span / jit:.3f}x" for kind, span in zip(list(spans)[1:], others, strict=True))
        print(f"{name}: JIT {jit:.1f} µs; {ratios}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["results", "times"])
    parser.add_argument("manifest", nargs="?", type=Path, default=Path(__file__).parent / "manifests/generality.yaml")
    parser.add_argument("--store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=200)
    options = parser.parse_args()
    manifest = yaml.safe_load(options.manifest.read_text())
    sys.path += [str(options.manifest.parent / folder) for folder in manifest["python_path"]]
    os.environ |= manifest.get("env", {})
    serve = partial(build_farm.activate, manifest["name"], options.store)
    if options.part == "times":
        times(manifest["kernels"], serve)
    else:
        results(manifest["kernels"], serve, options.seed, options.shapes)
