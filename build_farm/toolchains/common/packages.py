"""Identifying an installed compiler package by its files, without importing it."""

import hashlib
import importlib.util
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import NoCompilerError, listing
from build_farm.model.variants import Toolchain

RECORDS = "*.dist-info/RECORD"
_VERSION = re.compile(rb"""(?<=^__version__ = ["']).+(?=["'])""", re.MULTILINE)
# FlyDSL's module that holds a digest of its native files, which differ between Python versions.
_IGNORED = "_native_digest.py"


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise NoCompilerError(f"this install cannot build: it lacks `{package}`.", "Install it with pip.")
    return Path(spec.origin).parent


def toolchain_of(package: str) -> Toolchain:
    """The package's version, and a digest of its Python files."""
    root = folder_of(package)
    # As the package says it, which is what serving compares. A build from source may have no metadata.
    version = _VERSION.search((root / "__init__.py").read_bytes())
    return Toolchain(package, version[0].decode() if version else "unknown", fingerprint(_sources(root)))


@cache
def has_sources_of(built: Toolchain, release_format: int) -> bool:
    """Whether the installed package would have this digest if it called itself by this version."""
    root = folder_of(built.name)
    renamed = _VERSION.sub(lambda _: built.version.encode(), (root / "__init__.py").read_bytes(), count=1)
    first = {"__init__.py": hashlib.sha256(renamed).hexdigest()}
    if fingerprint(_sources(root) | first) == built.sources:
        return True
    # Format 1 left out linked folders, such as the back ends of an editable install.
    return release_format == 1 and fingerprint(_sources(root, follow_links=False) | first) == built.sources


def _sources(root: Path, *, follow_links: bool = True) -> dict[str, str]:
    """The hash of each Python file, by its path from `root`."""
    hashes = {}
    for folder, _, names in os.walk(root, followlinks=follow_links):
        for path in (f"{folder}/{name}" for name in names if name.endswith(".py") and name != _IGNORED):
            with open(path, "rb") as file:
                hashes[path.removeprefix(f"{root}/")] = hashlib.sha256(file.read()).hexdigest()
    return hashes


def shared_folder(package: str) -> tuple[str, str] | None:
    """If several distributions have installed the package, return the problem and its remedy.

    pip lets `triton` overwrite `triton-rocm`, and leaves the files that only the first had.
    """
    root = folder_of(package)
    owners = list(distributions_with(root.parent, [f"{package}/__init__.py"]))
    if len(owners) < 2:
        return None
    cause = f"{listing(map(' '.join, owners))} each installed {root}, so it may be a mix"
    names = " ".join(name for name, _ in owners)
    return cause, f"run `pip uninstall {names}`, then install only the one that you serve with"


def distributions_with(
    folder: Path, files: Iterable[str], read: Callable[[Path], bytes] = Path.read_bytes
) -> Iterator[tuple[str, str]]:
    """Yield the name and version of each distribution that has installed one of these files in `folder`."""
    lines = [f"\n{file},".encode() for file in files]
    for record in sorted(folder.glob(RECORDS)):
        text = read(record)
        if any(text.startswith(line[1:]) or line in text for line in lines):
            name, _, version = record.parent.stem.rpartition("-")
            yield name.replace("_", "-").lower(), version


def files_digest(files: Iterable[Path]) -> str:
    return fingerprint(list(map(file_hash, files)))


def library_hash(path: Path) -> str:
    """Hash a shared library as far as it is loaded. The rest, most of Triton's, is for debuggers."""
    from elftools.common.exceptions import ELFError  # A light install lacks it, and never builds.
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file, suppress(ELFError, OSError, ValueError):
        return file_hash(path, max(part["p_offset"] + part["p_filesz"] for part in ELFFile(file).iter_segments()))
    return file_hash(path)


def file_hash(path: str | Path, size: int = 0) -> str:
    """Hash a file, or its first `size` bytes."""
    # In one call, because every step would wait for the interpreter lock.
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return ""
        with mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as content:
            return hashlib.sha256(content).hexdigest()
