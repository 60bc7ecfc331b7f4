"""A store in one file: an uncompressed tar archive. It is read in place, so its names never become paths."""

import os
import tarfile

from build_farm.model.errors import StoreError
from build_farm.store.backends.base import MAX_DOCUMENT_BYTES, Stat, too_large
from build_farm.store.backends.directory import LocalFile, explained
from build_farm.store.backends.readonly import ReadOnly


class _Member:
    remote = False
    checksum = ""

    def __init__(self, archive: LocalFile, member: tarfile.TarInfo) -> None:
        self.size = member.size
        self._archive = archive
        self._start = member.offset_data

    def read(self, offset: int, size: int) -> bytes:
        return self._archive.read(self._start + offset, min(size, self.size - offset))


class Bundle(ReadOnly):
    remote = False

    def __init__(self, path: str) -> None:
        self.location = path
        self.address = os.path.abspath(path)
        with explained("read", path), open(path, "rb") as file:
            self._archive = LocalFile(os.dup(file.fileno()), path)
            try:
                with tarfile.open(fileobj=file, mode="r:") as archive:
                    members = [member for member in archive if member.isfile() and not member.issparse()]
            except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError):
                raise StoreError(
                    f"{path} is no store and no whole bundle. Copy the bundle again, and unpack it if it is compressed."
                ) from None
        self._members = {member.name.removeprefix("./"): member for member in members}

    def open(self, name: str) -> _Member | None:
        return _Member(self._archive, self._members[name]) if name in self._members else None

    def read(self, name: str) -> bytes | None:
        file = self.open(name)
        if file and file.size > MAX_DOCUMENT_BYTES:
            raise too_large(f"{name} in {self.location}", MAX_DOCUMENT_BYTES)
        return file.read(0, file.size) if file else None

    def scan(self, folder: str) -> dict[str, Stat]:
        inside = sorted(name for name in self._members if name.startswith(f"{folder}/"))
        return {name[len(folder) + 1 :]: Stat(self._members[name].size, self._members[name].mtime) for name in inside}


def write_bundle(folder: str, partial: str, path: str) -> None:
    """Archive the store in `folder`. `partial` lies on the file system of `path`, which appears whole or not at all."""
    names = sorted(os.path.relpath(f"{parent}/{name}", folder) for parent, _, own in os.walk(folder) for name in own)
    with explained("write", path):
        with open(partial, "wb") as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                for name in names:
                    member = tarfile.TarInfo(name)  # With no owner and no time, equal stores give equal bundles.
                    member.size = os.path.getsize(f"{folder}/{name}")
                    with open(f"{folder}/{name}", "rb") as content:
                        archive.addfile(member, content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
