"""Timing contenders in turns, and running the command line as a user would."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.workloads import ROOT

# It gets an empty folder, and returns what must be the same for all contenders.
Contender = Callable[[Path], object]


def environment(**more: object) -> dict[str, str]:
    """Python may cache bytecode, for us and for every baseline."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path} | {name: str(value) for name, value in more.items()}


def run(module: str, *arguments: object, given: object = None, **variables: object) -> Any:
    """Run a module whose last line of output is JSON."""
    return json.loads(output_of(module, *arguments, given=given, **variables).splitlines()[-1])


def output_of(
    module: str, *arguments: object, given: object = None, timeout: float | None = None, **variables: object
) -> str:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, input=json.dumps(given), env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def spread(seconds: list[float]) -> str:
    digits = 4 if max(seconds) < 0.1 else 3 if max(seconds) < 1 else 2
    return f"{statistics.median(seconds):.{digits}f} s ({min(seconds):.{digits}f} to {max(seconds):.{digits}f})"


def timed(contenders: Mapping[str, Contender], rounds: int) -> tuple[dict[str, list[float]], list[object]]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    outputs = []
    for _ in range(rounds):
        for name, contender in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                outputs.append(contender(Path(folder)))
                times[name].append(time.perf_counter() - started)
    return times, outputs


def contest(title: str, ours: Contender, name: str, baseline: Contender, rounds: int) -> None:
    times, outputs = timed({"ours": ours, name: baseline}, rounds)
    if any(output != outputs[0] for output in outputs):
        sys.exit(f"{title}: our output differs from the baseline's")
    ratio = statistics.median(times[name]) / statistics.median(times["ours"])
    print(f"{title}: ours {spread(times['ours'])}, {name} {spread(times[name])}: {ratio:.2f}x as fast", flush=True)
