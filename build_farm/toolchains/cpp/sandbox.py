"""Folders that the workers of one build share: a copy of an entry's sources, and what a compiler prepares once."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.variants import Failed
from build_farm.toolchains.base import SOURCE_CHANGED
from build_farm.toolchains.cpp.includes import Includes, Place, read_source, resolved
from build_farm.toolchains.cpp.unit import Source

_COMPLETE, _SYSTEM_HEADERS = ".complete", ".system-headers"


def shared_folder(key: object, fill: Callable[[Path], Failed | None]) -> Path | Failed:
    """Return the folder for `key`, which the first worker to ask fills. It goes with the build's scratch folder."""
    folder = Path(tempfile.gettempdir(), f"cpp-{hex_of(fingerprint(key))[:32]}")
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _COMPLETE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            if failure := fill(folder):
                return failure
            (folder / _COMPLETE).touch()
    return folder


class Sandbox:
    """The compiler runs in `folder`, where it finds exactly the files that are in the key, by relative paths."""

    def __init__(self, root: Path, source: Source, files: Mapping[str, str]) -> None:
        self._root = root
        # Deep enough that no `..` leads out.
        depth = 1 + max(name.split("/").count("..") for name in (*files, *source.include))
        self.folder = root.joinpath(*["_"] * depth)

    @classmethod
    def of(
        cls, source: Source, files: Mapping[str, str], system: Sequence[Place], implicit: Sequence[str]
    ) -> "Sandbox | Failed":
        """Copy the files, and check that they and the system's headers are still those that were planned."""

        def fill(root: Path) -> Failed | None:
            folder = cls(root, source, files).folder
            try:
                texts = {name: read_source(path) for name, path in files.items()}
            except OSError:
                return SOURCE_CHANGED
            for name in (".", *source.include, *map(os.path.dirname, files)):
                (folder / name).mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (folder / name).write_bytes(text)
            main, *folders = (Place(name, str(folder / name)) for name in (source.file, *source.include))
            includes = Includes(main, [*folders, *system], implicit, source.hints)
            (root / _SYSTEM_HEADERS).write_bytes(b"\0".join(map(os.fsencode, includes.system)))
            is_same = (includes.digest, includes.system_digest) == (source.digest, source.system_digest)
            return None if is_same else SOURCE_CHANGED

        root = shared_folder((source.file, source.include, source.digest, source.system_digest), fill)
        return root if isinstance(root, Failed) else cls(root, source, files)

    def unlisted(self, headers: Sequence[str]) -> list[str]:
        """Return those of the headers that a compiler has read which are not in the key."""
        listed = set(map(os.fsdecode, (self._root / _SYSTEM_HEADERS).read_bytes().split(b"\0")))
        inside = resolved(f"{self._root}/")
        paths = (resolved(os.path.join(self.folder, header)) for header in headers)
        return [path for path in paths if path not in listed and not path.startswith(inside)]
