"""Identifying an installed compiler package by its files, without importing it."""

import hashlib
import importlib.util
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import UsageError
from build_farm.model.variants import Toolchain


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise UsageError(f"this install cannot build: it lacks `{package}`. Install build-farm with its dependencies.")
    return Path(spec.origin).parent


def toolchain_of(package: str, *, ignored: str = "") -> Toolchain:
    """The package's version, and a digest of its Python files but for the one named `ignored`."""
    root = folder_of(package)
    # As the package says it, which is what serving compares. A build from source may have no metadata.
    version = re.search(rb"""^__version__ = ["'](.+)["']""", (root / "__init__.py").read_bytes(), re.M)
    files = (path for path in root.rglob("*.py") if path.name != ignored)
    sources = {path.relative_to(root).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    return Toolchain(package, version[1].decode() if version else "unknown", fingerprint(sources))


def files_digest(files: Iterable[Path]) -> str:
    return fingerprint(list(map(file_hash, files)))


def file_hash(path: str | Path) -> str:
    # In one call, because every step would wait for the interpreter lock.
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return ""
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return hashlib.sha256(content).hexdigest()
