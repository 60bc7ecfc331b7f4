"""A store in one file: an uncompressed tar archive. It is read in place, so its names never become paths."""

import os
import tarfile
from pathlib import Path

from build_farm._atomic import open_atomically
from build_farm.model.errors import StoreError
from build_farm.store.backends.base import Stat, Storage
from build_farm.store.backends.directory import LocalFile, os_errors


class Bundle(Storage):
    listable = True

    def __init__(self, path: str) -> None:
        self.location, self.address = path, os.path.abspath(path)
        with os_errors("read", path), open(path, "rb") as file:
            self._archive = LocalFile(os.dup(file.fileno()), path)
            try:
                with tarfile.open(fileobj=file, mode="r:") as archive:
                    members = [member for member in archive if member.isfile() and not member.issparse()]
            except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError):
                remedy = "Check the path. If it is a bundle, copy it again, and decompress it if it is compressed."
                raise StoreError(f"{path} is neither a folder nor a complete bundle. {remedy}") from None
        self._members = {member.name.removeprefix("./"): member for member in members}

    def open(self, name: str) -> LocalFile | None:
        member = self._members.get(name)
        return self._archive.slice(member.offset_data, member.size) if member else None

    def scan(self, folder: str) -> dict[str, Stat]:
        inside = sorted(name for name in self._members if name.startswith(f"{folder}/"))
        return {name[len(folder) + 1 :]: Stat(self._members[name].size, self._members[name].mtime) for name in inside}


def write_bundle(folder: str, path: str) -> None:
    """Archive the store in `folder` as `path`, atomically."""
    names = sorted(str(file.relative_to(folder)) for file in Path(folder).rglob("*") if file.is_file())
    with os_errors("write", path), open_atomically(path, durable=True) as file, tarfile.TarFile(None, "w", file) as tar:
        for name in names:
            member = tarfile.TarInfo(name)  # With no owner and no time, equal stores give equal bundles.
            member.size = os.path.getsize(f"{folder}/{name}")
            with open(f"{folder}/{name}", "rb") as content:
                tar.addfile(member, content)
