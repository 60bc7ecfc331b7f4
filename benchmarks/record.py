"""Recording two transformers models on the virtual GPU, beside importing and building them on meta tensors.

It needs transformers and fla-core: pip install transformers einops, and pip install --no-deps fla-core.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time


def measured(command):
    """Seconds, and the largest resident set of the command or any of its children, in MiB."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for model in ("llama", "qwen3-next"):
        program = [sys.executable, "-m", "benchmarks.generate", model]
        with tempfile.TemporaryDirectory() as folder:
            record = [sys.executable, "-m", "build_farm", "record", "--to", f"{folder}/seen", "--target", "sm_90", "--"]
            commands = [*program, "large", "meta"], [*record, *program, "large", "cuda"]
            bare, ours = zip(*(map(measured, commands) for _ in range(rounds)), strict=True)
            small_mib = measured([*record, *program, "small", "cuda"])[1]
        (bare_s, _), (ours_s, large_mib) = (map(statistics.median, zip(*runs, strict=True)) for runs in (bare, ours))
        print(f"{model}: recorded in {ours_s:.1f} s, built on meta in {bare_s:.1f} s: {ours_s / bare_s:.2f}x the time")
        print(f"  {large_mib:.0f} MiB, and {small_mib:.0f} MiB with 1/16 of the weights: {large_mib / small_mib:.2f}x")


if __name__ == "__main__":
    main()
