"""Running a command to record or check what it launches, on this machine's GPU or on a virtual one."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import replace

from build_farm.model.errors import BuildFarmError, UsageError
from build_farm.model.recording import Line
from build_farm.model.results import Checked, Recorded, VirtualRun
from build_farm.serving.activation import open_releases, variables
from build_farm.serving.policy import CAPTURE_TARGET, RECORD_INTACT, VIRTUAL_GPU, Policy, from_environment
from build_farm.serving.recorder import Recorder, add_source, is_recording, read_lines
from build_farm.serving.virtual_program import Event, Machine
from build_farm.serving.virtual_targets import GpuOptions
from build_farm.trace.gpu import EAGER_TORCH, emulation
from build_farm.trace.gpu.products import Gpu

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOPPED = {128 + number for number in _FORWARDED}


def record_command(command: Sequence[str], to: str | os.PathLike[str], options: GpuOptions) -> Recorded:
    """With no targets in `options`, the command runs on this machine's GPU."""
    targets, path = options.resolved(), os.path.abspath(to)
    try:
        open(path, "ab").close()
    except OSError as error:
        raise UsageError(f"cannot write {to}: {error.strerror}. Name a file in a folder that exists.") from None
    # A mistyped --to must not overwrite an unrelated file.
    if not is_recording(path):
        raise UsageError(f"{to} is not a recording. Name a new file, or a recording to add to.")
    runs = []
    for target in targets:
        run, events = _run_virtually(command, Machine(target, options.native_ops, "", checks=False), Policy())
        _add_events(path, events)
        runs.append(run)
        if run.exit_code in _STOPPED:
            break
    code = next((run.exit_code for run in runs if run.exit_code), 0) if targets else _record_on_gpu(command, path)
    lines = list(read_lines(path))
    return Recorded(
        code,
        _count_variants(line for line in lines if line.config is not None and not line.fails),
        sum(line.winner is not None for line in lines),
        {line.kernel: line.unservable for line in lines if line.unservable and not line.compiler},
        tuple(runs),
        tuple((line.kernel, line.unservable) for line in lines if line.compiler),
    )


def check_command(command: Sequence[str], policy: Policy, options: GpuOptions, stdout: IO[Any] | None) -> Checked:
    policy, catalogs = open_releases(
        replace(policy, on_miss="error", preload=False, metrics=False, miss_log="", record="")
    )
    # A release knows the products that its manifest described.
    built = {target.name: target for catalog in catalogs for target in catalog.root.targets}
    runs = []
    for target in options.resolved(built):
        runs.append(_run_virtually(command, Machine(target, options.native_ops, "", checks=True), policy, stdout)[0])
        if runs[-1].exit_code in _STOPPED:
            break
    return Checked(tuple(runs))


def _record_on_gpu(command: Sequence[str], path: str) -> int:
    policy = replace(from_environment(os.environ), record=path)
    with tempfile.TemporaryDirectory(prefix="build-farm-") as folder:
        (intact := Path(folder, "intact")).touch()
        code = _run(command, variables(policy, os.environ) | {RECORD_INTACT: str(intact)})
        if not intact.exists():
            raise BuildFarmError(f"{path} is incomplete: a process could not write to it. Fix that, and record again.")
    Recorder(path).sort(is_alone=True)
    return code


def _run_virtually(
    command: Sequence[str], machine: Machine, policy: Policy, stdout: IO[Any] | None = None
) -> tuple[VirtualRun, list[Event]]:
    with tempfile.TemporaryDirectory(prefix="build-farm-", ignore_cleanup_errors=True) as folder:
        machine = replace(machine, folder=folder)
        machine.events.touch()
        path = emulation.path_with_tools(Gpu(machine.target), Path(folder))
        ours = {VIRTUAL_GPU: msgspec.json.encode(machine).decode(), "PATH": path}
        ours[CAPTURE_TARGET] = machine.target.name if machine.checks else ""
        code = _run(command, variables(policy, os.environ) | EAGER_TORCH | ours, stdout)
        # What follows the last line end is from a process that is still running, or was killed.
        events = [msgspec.json.decode(text, type=Event) for text in machine.events.read_bytes().split(b"\n")[:-1]]
    variants = _count_variants(event.line for event in events if event.line and not event.line.compiler)
    limits = tuple(sorted({event.limit for event in events if event.limit}))
    misses = tuple(sorted({event.missed for event in events if event.missed}))
    return VirtualRun(machine.target.name, code, variants, limits, misses), events


def _count_variants(lines: Iterable[Line]) -> int:
    """A variant has a line for each autotuned launch that may choose it."""
    return len({str(replace(line, format=0, tuning="")) for line in lines})


def _add_events(path: str, events: Sequence[Event]) -> None:
    try:
        for name, text in {event.source for event in events if event.source}:
            add_source(path, name, text)
        (recorder := Recorder(path)).add(event.line for event in events if event.line)
        recorder.sort(is_alone=True)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or path}: {error.strerror}. The run is not recorded.") from None


def _run(command: Sequence[str], added: Mapping[str, str], stdout: IO[Any] | None = None) -> int:
    code = _wait(subprocess.Popen(command, env={**os.environ, **added}, stdout=stdout))
    return code if code >= 0 else 128 - code


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Wait for the process, and forward stop signals to it so that it can shut down cleanly."""
    if threading.current_thread() is not threading.main_thread():
        return process.wait()

    def forward(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to the whole foreground group, so the server has that one already.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
