"""Storage in a directory. Every write is a rename."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from build_farm.model.atomic import write_atomically
from build_farm.model.errors import StoreError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, Change, Stat, too_large

_REMEDIES = {
    "ENOSPC": "Free some space, or name another store.",
    "EDQUOT": "Free some space, or name another store.",
    "EACCES": "Check the folder's permissions.",
    "EROFS": "Name a store that can be written.",
}


@contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        import errno

        remedy = _REMEDIES.get(errno.errorcode.get(error.errno or 0, ""), "Check the store's path.")
        raise StoreError(f"cannot {verb} {path}: {error.strerror}. {remedy}") from None


class LocalFile:
    remote = False
    checksum = ""

    def __init__(self, descriptor: int, path: str) -> None:
        """It takes over the descriptor."""
        self._descriptor = descriptor
        self._path = path
        self._close = os.close  # `os` may be gone when the interpreter exits.
        self.size = os.fstat(descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        # pread keeps no position, so threads and forked children can share the descriptor.
        with explained("read", self._path):
            return os.pread(self._descriptor, max(min(size, self.size - offset), 0), offset)

    def __del__(self) -> None:
        self._close(self._descriptor)


class Directory:
    remote = False

    def __init__(self, path: str) -> None:
        self.location = path
        self.address = os.path.abspath(path)

    def path(self, name: str) -> str:
        return os.path.join(self.address, name)

    def open(self, name: str) -> LocalFile | None:
        with explained("read", self.path(name)), suppress(FileNotFoundError):
            return LocalFile(os.open(self.path(name), os.O_RDONLY), self.path(name))
        return None

    def read(self, name: str) -> bytes | None:
        file = self.open(name)
        if file and file.size > MAX_DOCUMENT_BYTES:
            raise too_large(self.path(name), MAX_DOCUMENT_BYTES)
        return file.read(0, file.size) if file else None

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        path, temporary = self.path(name), self.path(f"tmp/{os.urandom(12).hex()}")
        with explained("write", path):
            for folder in (os.path.dirname(temporary), os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            write_atomically(path, data, durable=durable, temporary=temporary)

    def update(self, name: str, change: Change) -> None:
        import fcntl

        folder = os.path.dirname(self.path(name))
        with explained("write", self.path(name)):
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

        top, found = self.path(folder), {}
        with explained("list", top):
            for path in (f"{parent}/{name}" for parent, _, names in os.walk(top, onerror=fail) for name in names):
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    found[path[len(top) + 1 :]] = Stat(status.st_size, status.st_mtime)
        return dict(sorted(found.items()))

    def delete(self, name: str) -> None:
        with explained("delete", self.path(name)), suppress(FileNotFoundError):
            os.unlink(self.path(name))
