"""Which release of each toolchain is installed. No compiler is imported to find out."""

import hashlib
import importlib.util
import os
import re
from pathlib import Path

from build_farm.model.encoding import fingerprint
from build_farm.model.variants import Toolchain
from build_farm.toolchains.base import Installation
from build_farm.toolchains.triton.native import native_digest


def describe(name: str, triton: Installation) -> Installation:
    if name == "triton":
        return triton
    if name == "prebuilt":
        return Installation(Toolchain(name, "1", fingerprint()), "")
    files = sorted(folder_of(name).glob("_mlir/_mlir_libs/*.so*"))
    # FlyDSL links with Triton's linker and bitcode, unless the manifest's `env` names a ROCm.
    if rocm := os.environ.get("ROCM_PATH"):
        files += sorted(path for part in ("llvm/bin/ld.lld", "amdgcn/bitcode/*.bc") for path in Path(rocm).glob(part))
    return Installation(flydsl_toolchain(), fingerprint(native_digest(list(map(str, files))), triton.native))


def flydsl_toolchain() -> Toolchain:
    # As the package says it, which is what serving compares. A build from source may have no metadata.
    root = folder_of("flydsl")
    version = re.search(r"""^__version__ = ["'](.+)["']""", (root / "__init__.py").read_text(), re.M)
    return Toolchain("flydsl", version[1] if version else "unknown", sources_digest(root))


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed")
    return Path(spec.origin).parent


def sources_digest(root: Path) -> str:
    # FlyDSL writes the digest of its native files, which differ between Python versions, into a module.
    files = (path for path in root.rglob("*.py") if path.name != "_native_digest.py")
    return fingerprint({p.relative_to(root).as_posix(): hashlib.sha256(p.read_bytes()).hexdigest() for p in files})
