"""Atomic file writes: a reader sees the old file or the new one, even if the writer is killed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


def write_atomically(
    path: str | os.PathLike[str], data: bytes, *, durable: bool = False, mode: int | None = None, temporary: str = ""
) -> None:
    """Replace `path` with `data`. `mode` sets its permissions. See `open_atomically` for the other options."""
    with open_atomically(path, durable=durable, temporary=temporary) as file:
        file.write(data)
        if mode is not None:
            os.fchmod(file.fileno(), mode)


@contextmanager
def open_atomically(path: str | os.PathLike[str], *, durable: bool = False, temporary: str = "") -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds, and is removed if it fails.

    A `durable` write also survives a power cut. `temporary` is the temporary file's path, on the same file system;
    the default is a random hidden name beside `path`.
    """
    folder = os.path.dirname(path) or "."
    temporary = temporary or os.path.join(folder, f".{os.urandom(12).hex()}")
    try:
        with open(temporary, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    if durable:
        with suppress(OSError):  # Some network file systems cannot sync a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
