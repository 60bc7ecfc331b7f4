"""What is installed on a machine and so is never sent: it must be the same on both sides."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import listing

_PACKAGE = Path(__file__).absolute().parents[2]
# These differ between Python versions, or tell of packages that were never imported.
_UNCOMPARED = (".so", ".pyc", ".dist-info", ".egg-info")


def own_code() -> str:
    """A digest of build-farm itself, whose checks and launch data are part of every result."""
    return fingerprint({path.relative_to(_PACKAGE).as_posix(): _content(path) for path in _PACKAGE.rglob("*.py")})


def library_folders() -> tuple[str, ...]:
    return _prefixes(path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages"))


def installed_folders() -> tuple[str, ...]:
    return library_folders() + _prefixes([sysconfig.get_path("stdlib"), str(_PACKAGE)])


def library_files(paths: Iterable[str]) -> dict[str, str]:
    """The digests of those of `paths` that belong to an installed library, by their names below its folder."""
    folders, ours = library_folders(), _prefixes([str(_PACKAGE)])
    names = {
        path[len(f) :]: path for path in paths for f in folders if path.startswith(f) and not path.startswith(ours)
    }
    return {
        name: _content(path)
        for name, path in names.items()
        if os.path.isfile(path) and not any(part.endswith(_UNCOMPARED) for part in name.split("/"))
    }


def library_differences(expected: Mapping[str, str]) -> str:
    """How this machine's libraries differ from the coordinator's `library_files`. Empty if they do not."""
    folders = [folder for folder in sys.path if os.path.isdir(folder)]
    found: dict[str, str] = {}
    for name, digest in sorted(expected.items()):
        path = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, name))), None)
        if path is None or _content(path) != digest:
            library = name.partition("/")[0].removesuffix(".py")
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


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple({f"{spell(folder)}/" for folder in folders for spell in (os.path.abspath, os.path.realpath)})


def _content(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
