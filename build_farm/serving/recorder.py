"""Adding to a recording, from many processes. Lines are appended, and the file is sorted when a writer ends."""

import atexit
import contextlib
import errno
import fcntl
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from build_farm._atomic import write_atomically
from build_farm.model.recording import Line

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Recorder:
    """Each line costs the same, however long the file is: it reads only what others have added since its last line."""

    def __init__(self, path: str) -> None:
        # A stream such as /dev/stderr, or an unrelated log, must not be read, sorted or replaced.
        self._is_stream = path.startswith(("/dev/std", "/dev/fd/", "/proc/")) or not is_recording(path)
        self._path = path if self._is_stream else os.path.realpath(path)
        self._lines: dict[str, str] = {}
        self._file, self._offset = (0, 0), 0

    def add(self, lines: Iterable[Line]) -> None:
        """Raises OSError, and then leaves no part of a line behind."""
        texts = list(dict.fromkeys(map(str, lines)))
        if self._is_stream:
            with open(self._path, "a") as stream:
                stream.write("".join(f"{text}\n" for text in texts))
            return
        with self._opened() as (file, is_locked):
            is_unfinished = self._catch_up(file)
            data = _joined(text for text in texts if self._lines.get(_subject(text)) != text)
            data = b"\n" + data if data and is_unfinished else data
            size = os.fstat(file.fileno()).st_size
            if file.write(data) != len(data):
                if is_locked:
                    file.truncate(size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._path)

    def sort(self, *, is_alone: bool = False) -> None:
        """Sort the file, keeping the later of two winners. With no lock, it does so only if `is_alone`."""
        if self._is_stream:
            return
        with self._opened() as (file, is_locked):
            file.seek(0)
            before = file.read()
            after = _joined(sorted({_subject(text): text for text in _texts(before)}.values()))
            if after != before and (is_locked or is_alone):
                # The lock protects the temporary name, so a kill leaves at most one file behind.
                mode = os.fstat(file.fileno()).st_mode
                write_atomically(self._path, after, mode=mode, temporary=f"{self._path}.new")

    def _catch_up(self, file: BinaryIO) -> bool:
        """Read the new lines. Return whether the last one lacks its end."""
        status = os.fstat(file.fileno())
        if self._file != (status.st_dev, status.st_ino) or status.st_size < self._offset:
            self._file, self._offset, self._lines = (status.st_dev, status.st_ino), 0, {}
        file.seek(self._offset)
        data = file.read()
        self._offset += (finished := data.rfind(b"\n") + 1)
        self._lines |= {_subject(text): text for text in _texts(data)}
        return finished < len(data)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, bool]]:
        """Open the file for appending, and lock it if its file system can."""
        while True:
            with open(self._path, "a+b", buffering=0) as file:
                if not _lock(file):
                    yield file, False
                    return
                try:
                    # The previous writer may have replaced the file while we waited for the lock.
                    if os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):
                        yield file, True
                        return
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.


@functools.cache
def recorder_of(path: str) -> Recorder:
    """This process's recorder for a file, which sorts it at exit."""

    def sort() -> None:
        with contextlib.suppress(OSError):  # No line is lost.
            recorder.sort()

    recorder = Recorder(path)
    atexit.register(sort)
    return recorder


def add_source(recording: str, path: str, content: str | bytes) -> None:
    """Write a kernel's source, or a file of host code, beside a recording."""
    file = Path(recording).parent / path
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".py":  # A package gives the module a known name.
        file.with_name("__init__.py").touch()
    write_atomically(file, content.encode() if isinstance(content, str) else content)


def is_recording(path: str) -> bool:
    """Return whether a file is a recording, is empty, or does not exist."""
    if not os.path.isfile(path):
        return not os.path.exists(path)
    lines = _texts(Path(path).read_bytes())
    valid = [line.startswith('{"format"') for line in lines if not line.startswith("#")]
    return all(valid) and (bool(valid) or not lines)


def read_lines(path: str) -> Iterator[Line]:
    """Yield the valid lines. A build reports the others."""
    for text in _texts(Path(path).read_bytes()):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            yield msgspec.json.decode(text, type=Line)


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _subject(text: str) -> str:
    """What a line is about: a winner replaces the one with the same `when`, and a miss or a file its earlier one."""
    if ', "host_file": ' in text:
        return text.partition(', "content": ')[0]
    if ', "when": ' in text:
        return text.partition(', "winner": ')[0]
    before, separator, _ = text.rpartition(', "seen": {"time": ')
    return f"{before}}}" if separator else text


def _texts(data: bytes) -> list[str]:
    return [line for raw in data.split(b"\n") if (line := raw.decode("utf-8-sig", "surrogateescape").strip())]


def _joined(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode(errors="surrogateescape")
