"""The size of a store, and the memory of a build over 2,000 variants."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.contenders import Builders
from benchmarks.measuring import environment
from benchmarks.workloads import Workload
from build_farm import api


def store_size(title: str, workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Builders(workload.write_manifest(Path(folder, "bench.yaml"))).ours(Path(folder))
        store = Path(folder, "store")
        sizes = {v.built.digest: v.built.size for s in api.show("bench", store=store).shards for v in s.variants}
        packs, whole = (sum(p.stat().st_size for p in store.glob(g) if p.is_file()) for g in ("packs/*", "**/*"))
    raw = sum(sizes.values())
    ratios = f"packs {raw / packs:.1f}x, whole store {raw / whole:.1f}x smaller"
    print(f"size, {len(sizes)} {title}, {workload.target}: raw {raw:,} B; {ratios}")


def memory(count: int) -> None:
    samples: list[tuple[int, int]] = []
    with tempfile.TemporaryDirectory() as folder:
        manifest = workloads.small(count).write_manifest(Path(folder, "bench.yaml"))
        command = [sys.executable, "-m", "build_farm", "build", manifest, "--store", f"{folder}/store"]
        env = environment(XDG_CACHE_HOME=f"{folder}/memory")
        build = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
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
    for target in ("gfx942", "sm_90"):
        store_size("of a sweep", workloads.gemms(workloads.SWEEP, target))
        store_size("tiles", workloads.gemms(workloads.TILES, target))
    memory(2000)
