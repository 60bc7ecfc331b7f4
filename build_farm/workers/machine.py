"""The cores and the modules that this process may use."""

import math
import os
import sys
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def module_path() -> list[str]:
    """Return `sys.path` without the current and the script's folder, so a build is the same from anywhere."""
    ours = str(Path(__file__).absolute().parents[2])
    local = {os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0]))} - {ours}
    return [*(path for path in map(os.path.abspath, sys.path) if path not in local), ours]
