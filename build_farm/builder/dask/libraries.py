"""Compares the installed libraries of the coordinator and a worker. They are never sent, so they must match."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from build_farm.model.errors import listing
from build_farm.toolchains.common.packages import file_hash, toolchain_of

_PACKAGE = Path(__file__).absolute().parents[2]
# These differ between Python versions, or describe packages that were never imported.
_UNCOMPARED = (".so", ".pyc", ".dist-info", ".egg-info")


class Libraries(Struct, frozen=True):
    """The digests of what the kernels' imports read."""

    # By their names below the folder of installed packages.
    files: dict[str, str]
    other_modules: set[str]


def package_digest() -> str:
    """Return a digest of build-farm itself, whose checks and launch data are part of every result."""
    return toolchain_of("build_farm").sources


def installed_folders() -> tuple[str, ...]:
    return _library_folders() + _prefixes([sysconfig.get_path("stdlib"), str(_PACKAGE)])


def libraries_among(read: Iterable[str]) -> Libraries:
    files = [(name, file_hash(path)) for path, name in _compared(read)]
    return Libraries({name: digest for name, digest in files if name}, {digest for name, digest in files if not name})


def libraries_of(paths: Iterable[str]) -> set[str]:
    """Name the installed libraries that hold these files."""
    return {_library(name) for _, name in _compared(paths) if name}


def foreign_module(read: Iterable[str], expected: Libraries) -> str | None:
    """Return a module that the coordinator did not import, such as an optional library that only we have."""
    libraries, digests = set(map(_library, expected.files)), {*expected.files.values(), *expected.other_modules}
    modules = _compared(path for path in read if path.endswith(".py"))
    return next(
        (path for path, name in modules if _library(name) not in libraries and file_hash(path) not in digests), None
    )


def library_differences(expected: Libraries) -> str:
    """Describe how this machine's libraries differ from the coordinator's. Empty if they do not."""
    folders = [folder for folder in sys.path if os.path.isdir(folder)]
    differences: dict[str, str] = {}
    for name, digest in sorted(expected.files.items()):
        path = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)
        if path is None or file_hash(path) != digest:
            differences.setdefault(_library(name), f"`{_library(name)}` ({name} {'differs' if path else 'is missing'})")
    return listing(differences.values(), 5) if differences else ""


def _compared(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each file of an installed library with its name, and each other module with an empty name."""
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
