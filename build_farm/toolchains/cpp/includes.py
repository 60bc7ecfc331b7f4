"""Finds every header that a source file may read, without running a compiler.

Conditions are not evaluated, and each folder that has a header of the name counts, so the result holds for all
configs. A header that this misses cannot be read either: the compiler sees only copies of those that it found.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from build_farm.model.encoding import fingerprint

MAX_FILE_BYTES = 64 * 2**20
# Where the sandbox has the files that a manifest names by absolute paths.
ROOT = ".root"

_GAP = rb"(?:\s|/\*.*?\*/)*"
_INCLUDE = re.compile(
    rb"(?:#[ \t]*(?:include(?:_next)?|import)|__has_include(?:_next)?\s*\()"
    + _GAP
    + rb'(?:"([^"\n\0]+)"|<([^>\n\0]+)>|(\w))'
)
_DEFINITION = re.compile(rb"#[ \t]*define[ \t]+\w+(.*)")
_HEADER_NAME = re.compile(r'"([\w ./+-]+)"|<([\w./+-]+)>|([\w./+-]+\.\w+)')


class Place(NamedTuple):
    """A file or folder. `name` is its relative path in the sandbox, and empty for one of the system's."""

    name: str
    path: str

    def joined(self, header: str) -> "Place":
        is_ours = self.name and not os.path.isabs(header)
        return Place(os.path.normpath(f"{self.name}/{header}") if is_ours else "", os.path.join(self.path, header))

    @property
    def folder(self) -> "Place":
        return Place(self.name and (os.path.dirname(self.name) or "."), os.path.dirname(self.path))


def place_of(path: str) -> Place:
    """Place a path of the manifest, whose folder is the current one."""
    return Place(os.path.normpath(ROOT + path if os.path.isabs(path) else path), os.path.abspath(path))


_real_folder = cache(os.path.realpath)


def resolved(path: str) -> str:
    """Resolve the links and `..` in a file's folder. Hundreds of headers share a few folders."""
    folder, name = os.path.split(path)
    return os.path.join(_real_folder(folder), name)


def read_source(path: str) -> bytes:
    """Read a file as UTF-8 with `\\n` line ends, so that how an editor saved it changes no digest."""
    with open(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise OSError(0, f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes", path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def header_names(texts: Iterable[str]) -> list[str]:
    """List all that looks like a header's name in these values of macros."""
    return sorted({"".join(groups) for text in texts for groups in _HEADER_NAME.findall(text)})


class Includes:
    """The closure of one source file. Raises OSError if a file that exists cannot be read."""

    def __init__(self, main: Place, folders: Sequence[Place], implicit: Iterable[str], hints: Iterable[str]) -> None:
        """`implicit` are included before the file. `hints` are names to which an `#include MACRO` may expand."""
        # The files to copy, by name: their paths, and their content.
        self.paths: dict[str, str] = {}
        self.texts: dict[str, bytes] = {}
        # The digest of each of the system's headers, by its resolved path.
        self.system: dict[str, str] = {}
        self._folders = folders
        self._seen: set[tuple[Place, str]] = set()
        self._hints = set(hints)
        # The folders of the files that have an `#include MACRO`.
        self._computing: set[Place] = set()
        pending = [main, *self._find(implicit, folders)]
        while pending:
            pending += self._read(pending.pop())
            if not pending and self._computing:
                pending += self._find(sorted(self._hints), [*sorted(self._computing), *folders])

    @property
    def digest(self) -> str:
        return fingerprint({name: hashlib.sha256(text).hexdigest() for name, text in self.texts.items()})

    @property
    def system_digest(self) -> str:
        return fingerprint(sorted((os.path.basename(path), digest) for path, digest in self.system.items()))

    def _find(self, headers: Iterable[str], folders: Sequence[Place]) -> Iterator[Place]:
        for header in headers:
            for folder in folders:
                if (folder, header) not in self._seen:
                    self._seen.add((folder, header))
                    if os.path.isfile(os.path.join(folder.path, header)):
                        yield folder.joined(header)

    def _read(self, file: Place) -> list[Place]:
        """Add a file, and return those that it includes."""
        real = resolved(file.path)
        if file.name in self.texts or (not file.name and real in self.system):
            return []
        text = read_source(file.path)
        spliced = text.replace(b"\\\n", b"")
        if file.name:
            self.paths[file.name], self.texts[file.name] = real, text
            self._hints.update(header_names(map(os.fsdecode, _DEFINITION.findall(spliced))))
        else:
            self.system[real] = hashlib.sha256(text).hexdigest()
        included: list[Place] = []
        for quoted, angled, macro in _INCLUDE.findall(spliced):
            if not macro:
                folders = [file.folder, *self._folders] if quoted else self._folders
                included += self._find([os.fsdecode(quoted or angled)], folders)
            elif file.name:
                self._computing.add(file.folder)
        return included
