"""Cold builds beside a warm pool, the store's size, and memory over 2,000 variants."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.workloads import Workload
from build_farm import api


def build_command(workload: Workload, folder: Path) -> list[str]:
    manifest = workload.write_manifest(folder / "bench.yaml")
    return [sys.executable, "-m", "build_farm", "build", str(manifest), "--store", str(folder / "store"), "--json"]


def ours(workload: Workload, folder: Path) -> list[str]:
    done = subprocess.run(build_command(workload, folder), capture_output=True, check=True)
    return [variant["digest"] for variant in json.loads(done.stdout)["variants"]]


def warm_pool(workload: Workload, folder: Path) -> list[str]:
    env = os.environ | {"TRITON_CACHE_DIR": str(folder), "TRITON_DISABLE_LINE_INFO": "1"}
    env["PYTHONPATH"] = os.pathsep.join([*workloads.PYTHON_PATH, env.get("PYTHONPATH", "")])
    jobs = json.dumps([workload.kernel, workload.signature, workload.configs(), workload.target]).encode()
    command = [sys.executable, "-m", "benchmarks.warm_pool"]
    return json.loads(subprocess.run(command, input=jobs, env=env, capture_output=True, check=True).stdout)


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def cold_build(title: str, workload: Workload, rounds: int) -> None:
    times: dict[Callable[[Workload, Path], list[str]], list[float]] = {ours: [], warm_pool: []}
    outputs = set()
    for _ in range(rounds):
        for contender, seconds in times.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                outputs.add(tuple(contender(workload, Path(folder))))
                seconds.append(time.perf_counter() - started)
    if len(outputs) != 1:
        sys.exit(f"{title}: the code objects differ from the baseline's")
    ratio = statistics.median(times[warm_pool]) / statistics.median(times[ours])
    print(f"cold build, {title}: ours {spread(times[ours])}, pool {spread(times[warm_pool])}: {ratio:.2f}x as fast")


def store_size(title: str, workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours(workload, Path(folder))
        store = Path(folder, "store")
        sizes = {v.built.digest: v.built.size for s in api.show("bench", store=store).shards for v in s.variants}
        packs, whole = (sum(p.stat().st_size for p in store.glob(g) if p.is_file()) for g in ("packs/*", "**/*"))
    raw = sum(sizes.values())
    ratios = f"packs {raw / packs:.1f}x, whole store {raw / whole:.1f}x smaller"
    print(f"size, {len(sizes)} {title}, {workload.target}: raw {raw:,} B; {ratios}")


def memory(count: int) -> None:
    samples: list[tuple[int, int]] = []
    with tempfile.TemporaryDirectory() as folder:
        command = build_command(workloads.small(count), Path(folder))
        build = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while build.poll() is None:
            with suppress(psutil.Error):
                children = [child.memory_info().rss for child in build.children(recursive=True)]
                if len(children) > 2:  # The zygote, the template, and the workers.
                    samples.append((build.memory_info().rss, max(children)))
            time.sleep(0.2)
    if build.returncode:
        sys.exit("the build failed")
    step = len(samples) / 4
    quarters = [samples[int(at * step) : int((at + 1) * step)] for at in range(4)]
    for column, name in enumerate(("coordinator", "largest worker")):
        peaks = [max(sample[column] for sample in quarter) / 2**20 for quarter in quarters]
        shown = ", ".join(f"{peak:.0f}" for peak in peaks)
        print(f"memory, {count:,} variants, {name}: {shown} MiB by quarter; last to first {peaks[3] / peaks[0]:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    cold_build("200 small kernels", workloads.small(200), rounds)
    cold_build("48 GEMMs", workloads.gemms(workloads.TILES), rounds)
    for target in ("gfx942", "sm_90"):
        store_size("of a sweep", workloads.gemms(workloads.SWEEP, target))
        store_size("tiles", workloads.gemms(workloads.TILES, target))
    memory(2000)
