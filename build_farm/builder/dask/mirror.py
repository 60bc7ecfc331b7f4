"""The user's files that a build used, packed on the coordinator and laid out again on a worker.

Only what was used travels, since a project's folder also holds keys, stores and virtual environments.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from msgspec import Struct

from build_farm.builder.dask.libraries import installed_folders

_MAX_FILE_BYTES = 64 * 2**20


class Sources(Struct):
    """All paths are absolute, and the coordinator's."""

    files: dict[str, bytes] = {}
    # The names in each folder that was listed.
    listings: dict[str, list[bytes]] = {}
    folders: set[str] = set()
    absent: set[str] = set()


def pack(inputs: Iterable[tuple[str, str]], roots: Collection[str], named: Iterable[str]) -> Sources:
    """Pack the inputs. `roots` are the folders where modules are found, and `named` the files that jobs name."""
    used = {*inputs, *(("list", root) for root in roots)}
    sources = Sources()
    # Any other file was reached by an absolute path, which on a worker leads to the worker's own.
    near = tuple({os.path.join(*Path(root).parts[:2], "") for root in roots})
    installed = installed_folders()
    for how, path in used:
        if path in roots or (f"{path}/".startswith(near) and not f"{path}/".startswith(installed)):
            # A job that needs what cannot be sent comes back to the coordinator.
            with contextlib.suppress(OSError):
                _add(sources, how, path)
    sources.files |= {os.path.normpath(path): Path(path).read_bytes() for path in set(named)}
    return sources


def _add(sources: Sources, how: str, path: str) -> None:
    if not os.path.exists(path):
        sources.absent.add(path)
    elif os.path.isdir(path):
        sources.folders.add(path)
        if how == "list":
            sources.listings[path] = os.listdir(os.fsencode(path))
    elif os.path.isfile(path) and os.path.getsize(path) <= _MAX_FILE_BYTES:
        sources.files[path] = Path(path).read_bytes()


def split(item: str) -> tuple[str, str]:
    """Split an input of `workers.dependencies` into how it was used, and its path."""
    how, _, path = item.partition(":")
    return how, os.path.normpath(path)


class Mirror:
    """The sources below `root`, each at its full path, so that every relative path between them holds."""

    def __init__(self, sources: Sources, root: str) -> None:
        self._root = os.path.realpath(root)
        folders = sources.folders | set(map(os.path.dirname, sources.files))
        for folder in folders:
            os.makedirs(self.path(folder), exist_ok=True)
        for path, content in sources.files.items():
            Path(self.path(path)).write_bytes(content)
        self._listings = {folder: set(map(os.fsdecode, names)) for folder, names in sources.listings.items()}
        for folder, names in self._listings.items():
            for name in names:
                # Code that picks a table from a listing sees every name, and can open only what was sent.
                with contextlib.suppress(FileExistsError):
                    os.symlink(f"{self._root}.unsent", self.path(f"{folder}/{name}"))
        self._absent = sources.absent
        self._known = {*sources.files, *folders, *(str(up) for folder in folders for up in Path(folder).parents)}

    def path(self, original: str) -> str:
        return self._root + os.path.normpath(original)

    def original(self, text: str) -> str:
        """Return `text` with the coordinator's paths in place of ours."""
        return text.replace(self._root, "")

    def holds(self, item: str) -> bool:
        return f":{self._root}/" in item

    def read_outside(self, inputs: Iterable[str]) -> list[str]:
        return [path for how, path in map(split, inputs) if how == "read" and not path.startswith(f"{self._root}/")]

    def unsent(self, inputs: Iterable[str]) -> str | None:
        """Return an input that was not sent, so that it may differ from the coordinator's."""
        for how, path in (split(self.original(item)) for item in inputs if self.holds(item)):
            if not (path in (self._listings if how == "list" else self._known) or self._is_absent(path)):
                return path
        return None

    def _is_absent(self, path: str) -> bool:
        folder, name = os.path.split(path)
        if path in self._absent or name not in self._listings.get(folder, {name}):
            return True
        return bool(name) and self._is_absent(folder)
