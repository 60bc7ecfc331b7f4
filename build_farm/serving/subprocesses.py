"""Recording what a program launches."""

import os
import signal
import subprocess
import threading
from collections.abc import Sequence

import msgspec

from build_farm.model.errors import UsageError
from build_farm.model.results import Recorded
from build_farm.serving.activation import variables
from build_farm.serving.policy import from_environment
from build_farm.serving.recorder import is_recording, read_lines


def record_command(command: Sequence[str], to: str | os.PathLike[str]) -> Recorded:
    path = os.path.abspath(to)
    try:
        open(path, "ab").close()
    except OSError as error:
        raise UsageError(f"cannot write {to}: {error.strerror}. Name a file in a folder that exists.") from None
    # A mistyped --to must not overwrite an unrelated file.
    if not is_recording(path):
        raise UsageError(f"{to} is not a recording. Name a new file, or a recording to add to.")
    policy = msgspec.structs.replace(from_environment(os.environ), record=path)
    code = _wait(subprocess.Popen(command, env=dict(os.environ) | variables(policy, os.environ)))
    lines = list(read_lines(path))
    return Recorded(
        code if code >= 0 else 128 - code,
        sum(line.config is not None for line in lines),
        sum(line.winner is not None for line in lines),
        {line.kernel: line.unservable for line in lines if line.unservable},
    )


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Wait for the process, and forward stop signals to it so that it can shut down cleanly."""
    if threading.current_thread() is not threading.main_thread():
        return process.wait()

    def forward(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to the whole foreground group, so the server has that one already.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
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
