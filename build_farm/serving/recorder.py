"""Adding to a recording, from many processes. The file is always complete and sorted."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import msgspec

from build_farm.model.atomic import write_atomically
from build_farm.model.recording import Line


def add_lines(path: str, new: Sequence[Line]) -> None:
    texts = set(map(str, new))
    # A stream such as /dev/stderr, or an unrelated log, must not be sorted and replaced.
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or not is_recording(path):
        with open(path, "a") as stream:
            stream.write("".join(f"{text}\n" for text in sorted(texts)))
        return
    path = os.path.realpath(path)
    with _locked(path) as file:
        lines = set(_lines(file))
        if texts <= lines:
            return
        for text in (str(line) for line in new if line.winner is not None):
            start = text[: text.index('"winner"')]
            lines = {old for old in lines if not old.startswith(start)}
        data = "".join(f"{item}\n" for item in sorted(lines | texts)).encode(errors="surrogateescape")
        # The lock protects the temporary name, so a kill leaves at most one file behind.
        write_atomically(path, data, mode=os.fstat(file.fileno()).st_mode, temporary=f"{path}.new")


def is_recording(path: str) -> bool:
    """Return whether a file is a recording, is empty, or does not exist."""
    if not os.path.isfile(path):
        return not os.path.exists(path)
    with open(path, "rb") as file:
        lines = _lines(file)
    valid = [line.startswith('{"format"') for line in lines if not line.startswith("#")]
    return all(valid) and (bool(valid) or not lines)


def read_lines(path: str) -> Iterator[Line]:
    """Yield the valid lines. A build reports the others."""
    with open(path, "rb") as file:
        for text in _lines(file):
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                yield msgspec.json.decode(text, type=Line)


def _lines(file: BinaryIO) -> list[str]:
    return [line for raw in file if (line := raw.decode("utf-8-sig", "surrogateescape").strip())]


@contextlib.contextmanager
def _locked(path: str) -> Iterator[BinaryIO]:
    while True:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # The previous writer may have replaced the file while we waited for the lock.
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    file.seek(0)
                    yield file
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.
