"""Storage in a directory. Every write is a rename."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from build_farm._atomic import write_atomically
from build_farm.model.errors import StoreError
from build_farm.store.backends.base import Change, Stat, Storage

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space, or use another store."),
    errno.EACCES: "Check the folder's permissions.",
    errno.EROFS: "Use a writable store.",
}


@contextmanager
def os_errors(verb: str, path: str) -> Iterator[None]:
    """Turn an OSError into a StoreError with a remedy."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the store's path.")
        raise StoreError(f"cannot {verb} {path}: {error.strerror}. {remedy}") from None


class LocalFile:
    remote = False
    checksum = ""

    def __init__(self, descriptor: int, path: str) -> None:
        """Take ownership of the descriptor."""
        self._descriptor = descriptor
        self._path = path
        self._close = os.close  # `os` may be gone when the interpreter exits.
        self._start, self.size = 0, os.fstat(descriptor).st_size

    def slice(self, start: int, size: int) -> "LocalFile":
        """Open a part of this file as a file of its own."""
        with os_errors("read", self._path):
            part = LocalFile(os.dup(self._descriptor), self._path)
        part._start, part.size = start, min(size, self.size - start)
        return part

    def read(self, offset: int, size: int) -> bytes:
        # pread keeps no position, so threads and forked children can share the descriptor.
        with os_errors("read", self._path):
            return os.pread(self._descriptor, max(min(size, self.size - offset), 0), self._start + offset)

    def __del__(self) -> None:
        self._close(self._descriptor)


class Directory(Storage):
    writable = listable = True

    def __init__(self, path: str) -> None:
        self.location, self.address = path, os.path.abspath(path)

    def path(self, name: str) -> str:
        return os.path.join(self.address, name)

    def open(self, name: str) -> LocalFile | None:
        with os_errors("read", self.path(name)), suppress(FileNotFoundError):
            return LocalFile(os.open(self.path(name), os.O_RDONLY), self.path(name))
        return None

    def is_blank(self) -> bool:
        return os.path.isdir(self.address) and set(os.listdir(self.address)) <= {"tmp", "README.md"}

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        path, temporary = self.path(name), self.path(f"tmp/{os.urandom(12).hex()}")

        def attempt() -> None:
            for folder in (os.path.dirname(temporary), os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            write_atomically(path, data, durable=durable, temporary=temporary)

        with os_errors("write", path):
            try:
                attempt()
            except FileNotFoundError:  # `gc` removes the build cache's empty folders.
                attempt()

    def update(self, name: str, change: Change) -> None:
        folder = os.path.dirname(self.path(name))
        with os_errors("write", self.path(name)):
            os.makedirs(folder, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
        try:
            # The lock ends with the process. On a file system that has none, the last writer wins.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            old = self.read(name)
            if (new := change(old)) != old:
                self.write(name, new)
        finally:
            os.close(lock)

    def scan(self, folder: str) -> dict[str, Stat]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        top, files = self.path(folder), {}
        with os_errors("list", top):
            for path in (
                f"{parent}/{name}"
                for parent, _, names in os.walk(top, onerror=fail, followlinks=True)
                for name in names
            ):
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    files[path[len(top) + 1 :]] = Stat(status.st_size, status.st_mtime)
        return dict(sorted(files.items()))

    def delete(self, name: str) -> None:
        with os_errors("delete", self.path(name)), suppress(FileNotFoundError):
            os.unlink(self.path(name))
