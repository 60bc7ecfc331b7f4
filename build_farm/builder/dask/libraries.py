"""What is installed on a machine and so is never sent: it must be the same on both sides."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import listing

_PACKAGE = Path(__file__).absolute().parents[2]
# These differ between Python versions, or tell of packages that were never imported.
_UNCOMPARED = (".so", ".pyc", ".dist-info", ".egg-info")


class Libraries(Struct, frozen=True):
    """The digests of what the kernels' imports read."""

    # By their names below the folder of installed packages.
    files: dict[str, str]
    other_modules: set[str]


def own_code() -> str:
    """A digest of build-farm itself, whose checks and launch data are part of every result."""
    return fingerprint({path.relative_to(_PACKAGE).as_posix(): _content(path) for path in _PACKAGE.rglob("*.py")})


def installed_folders() -> tuple[str, ...]:
    return _library_folders() + _prefixes([sysconfig.get_path("stdlib"), str(_PACKAGE)])


def libraries_among(read: Iterable[str]) -> Libraries:
    found = Libraries({}, set())
    for path, name in _compared(read):
        digest = _content(path)
        if name:
            found.files[name] = digest
        elif path.endswith(".py"):
            found.other_modules.add(digest)
    return found


def foreign_module(read: Iterable[str], expected: Libraries) -> str | None:
    """One that the coordinator did not import, as where an optional library is installed on one side alone."""
    libraries, digests = set(map(_library, expected.files)), {*expected.files.values(), *expected.other_modules}
    modules = _compared(path for path in read if path.endswith(".py"))
    return next(
        (path for path, name in modules if _library(name) not in libraries and _content(path) not in digests), None
    )


def library_differences(expected: Libraries) -> str:
    """How this machine's libraries differ from the coordinator's. Empty if they do not."""
    folders = [folder for folder in sys.path if os.path.isdir(folder)]
    found: dict[str, str] = {}
    for name, digest in sorted(expected.files.items()):
        path = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)
        if path is None or _content(path) != digest:
            library = _library(name)
            found.setdefault(library, f"`{library}` ({name} {'differs' if path else 'is missing'})")
    return listing(found.values(), 5) if found else ""


def value_differences(theirs: object, ours: object) -> str:
    """The fields in which two values differ, said from the coordinator's side. Empty if they are equal."""
    there, here = (dict(_fields(msgspec.to_builtins(value), "")) for value in (theirs, ours))
    return "; ".join(
        f"{name} is {there.get(name, 'absent'):.19} there and {here.get(name, 'absent'):.19} here"
        for name in here | there
        if there.get(name) != here.get(name)
    )


def _fields(value: object, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list | tuple):
        own = value.get("name") if isinstance(value, dict) else None
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(item, f"{own or name} {key}".strip())
    else:
        yield name, str(value)


def _compared(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each file of an installed library with its name, and each module that is not installed with none."""
    folders, installed, ours = _library_folders(), installed_folders(), _prefixes([str(_PACKAGE)])
    for path in paths:
        name = next((path.removeprefix(folder) for folder in folders if path.startswith(folder)), "")
        wanted = not path.startswith(ours) if name else path.endswith(".py") and not path.startswith(installed)
        if wanted and not any(part.endswith(_UNCOMPARED) for part in name.split("/")) and os.path.isfile(path):
            yield path, name


def _library(name: str) -> str:
    return name.partition("/")[0].removesuffix(".py")


def _library_folders() -> tuple[str, ...]:
    return _prefixes(path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages"))


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple({f"{spell(folder)}/" for folder in folders for spell in (os.path.abspath, os.path.realpath)})


def _content(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
