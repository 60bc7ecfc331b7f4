"""The time to the first token of a Llama under torch.compile: cold, from torch's own caches, and from a release.

It needs a GPU, transformers and liger-kernel. With no arguments it takes these steps, whose second needs none of them:

    python -m benchmarks.torch_compile record FOLDER
    build-farm build FOLDER --store FOLDER/store
    python -m benchmarks.torch_compile time FOLDER
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import output_of, run, spread

CASES = {"default": ["large"], "max-autotune": ["small", "--mode", "max-autotune"]}
# The parts of the first call, by the names of torch's own timers.
BACK_END, COMPILE, KERNELS = "OutputGraph.call_user_compiler", "_compile.compile_inner", "async_compile.precompile"


def start(case, caches, *, under=(), more=()):
    """Run the model with its caches in this folder. `under` is a command of build-farm's."""
    program = ["benchmarks.llama", *CASES[case], *more]
    command = ["build_farm", *under, "--", sys.executable, "-m", *program] if under else program
    started = time.time()
    report = run(*command, TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=f"{caches}/triton", HF_HUB_OFFLINE=1)
    marks, phases = report["marks"], report["phases"]
    call = marks["first token"] - marks["model"]
    split = {
        "imports and weights": marks["model"] - started,
        "Dynamo": phases[COMPILE] - phases[BACK_END],
        "graphs": phases[BACK_END] - phases.get(KERNELS, 0),
        "kernels": phases.get(KERNELS, 0),
        "the rest": call - phases[COMPILE],
    }
    return {"process": marks["first token"] - started, "call": call, "split": split, "results": report["results"]}


def record(folder, case):
    (folder / case).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as caches:
        results = start(case, caches, under=["record", "--to", folder / case / "seen.jsonl"])["results"]
    (folder / case / "results.json").write_text(json.dumps(results))
    entries = [{"name": "llama", "recording": f"{case}/seen.jsonl"}]
    (folder / f"{case}.yaml").write_text(json.dumps({"version": 1, "name": case, "kernels": entries}))


def measure(folder, case, rounds):
    """Return the runs of each contender. The cold one runs once, and leaves the caches and the artifacts."""
    serve = ["run", case, "--store", folder / "store", "--allow-host-code"]
    with tempfile.TemporaryDirectory() as scratch:
        warm, artifacts = f"{scratch}/warm", f"{scratch}/artifacts"
        runs = {"cold": [start(case, warm, more=["--save-artifacts", artifacts])]}
        for at in range(rounds):
            runs.setdefault("warm caches", []).append(start(case, warm))
            loaded = start(case, f"{scratch}/loaded-{at}", more=["--load-artifacts", artifacts])
            runs.setdefault("load_cache_artifacts", []).append(loaded)
            runs.setdefault("ours", []).append(start(case, f"{scratch}/ours-{at}", under=serve))
    return runs


def report(folder, case, runs):
    recorded = json.loads((folder / case / "results.json").read_text())
    if any(item["results"] != recorded for item in runs["ours"]):
        sys.exit(f"{case}: the tokens or logits differ from those of the recorded run")
    for clock, title in (("process", "from the process's start"), ("call", "from the first call")):
        print(f"{case}, {title}:")
        ours = statistics.median(item[clock] for item in runs["ours"])
        for name, items in runs.items():
            seconds = [item[clock] for item in items]
            print(f"  {name}: {spread(seconds)}, {statistics.median(seconds) / ours:.2f}x our time")
    for name in ("warm caches", "ours"):
        splits = [item["split"] for item in runs[name]]
        parts = (f"{part} {statistics.median(split[part] for split in splits):.2f} s" for part in splits[0])
        print(f"{case}, {name}: {', '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", nargs="?", choices=["record", "time"])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    if options.step and not options.folder:
        parser.error("a step needs a folder")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        for case in options.cases:
            if options.step != "time":
                record(folder, case)
            if not options.step:
                output_of("build_farm", "build", folder / f"{case}.yaml", "--store", folder / "store")
            if options.step != "record":
                report(folder, case, measure(folder, case, options.rounds))


if __name__ == "__main__":
    main()
