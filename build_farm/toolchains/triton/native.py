"""The content of Triton's native files. This imports no Triton, so it can run beside that import."""

import hashlib
import importlib.util
import mmap
import os
from pathlib import Path

from build_farm.model.encoding import fingerprint

_FILES = ("_C/libtriton*.so", "backends/*/bin/ptxas*", "backends/*/lib/*.bc", "backends/*/lib/libtriton*.so")


def native_files() -> list[str]:
    spec = importlib.util.find_spec("triton")
    root = Path(spec.origin or "").parent if spec else Path()
    files = sorted(str(path) for pattern in _FILES for path in root.glob(pattern))
    # A manifest's `env` may swap in another ptxas or libdevice.
    files += [
        value
        for name, value in sorted(os.environ.items())
        if name.startswith("TRITON_") and name.endswith("_PATH") and os.path.isfile(value)
    ]
    return files


def native_digest(files: list[str]) -> str:
    return fingerprint(list(map(_file_hash, files)))


def _file_hash(path: str) -> str:
    # In one call, because every step would wait for the interpreter lock.
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return ""
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return hashlib.sha256(content).hexdigest()
