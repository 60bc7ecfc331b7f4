"""Adding to a recording, from many processes. The file is whole and sorted at every instant."""

import codecs
import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from build_farm.model.recording import Line


def add_line(path: str, line: Line) -> None:
    text = str(line).encode()
    # A stream such as /dev/stderr, or somebody's log, must not be sorted and replaced.
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or not is_recording(path):
        with open(path, "ab") as stream:
            stream.write(text + b"\n")
        return
    path = os.path.realpath(path)
    with _locked(path) as file:
        lines = set(filter(None, map(bytes.strip, file.read().splitlines())))
        if text in lines:
            return
        if line.winner is not None:
            start = text[: text.index(b'"winner"')]
            lines = {old for old in lines if not old.startswith(start)}
        # The lock makes this name ours, and a kill leaves at most this one file behind.
        with open(f"{path}.new", "wb") as new:
            new.writelines(item + b"\n" for item in sorted({*lines, text}))
        os.chmod(f"{path}.new", os.fstat(file.fileno()).st_mode)
        os.replace(f"{path}.new", path)


def is_recording(path: str) -> bool:
    """True also for a file that is empty or absent."""
    if not os.path.isfile(path):
        return not os.path.exists(path)
    with open(path, "rb") as file:
        lines = [line for raw in file if (line := raw.strip().removeprefix(codecs.BOM_UTF8))]
    ours = [line.startswith(b'{"format"') for line in lines if not line.startswith(b"#")]
    return all(ours) and (bool(ours) or not lines)


def read_lines(path: str) -> Iterator[Line]:
    """Those that can be read. A build reports the others."""
    with open(path, "rb") as file:
        for raw in file:
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                yield msgspec.json.decode(raw, type=Line)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[BinaryIO]:
    while True:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # The writer before us has replaced the file that we waited on.
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    file.seek(0)
                    yield file
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
