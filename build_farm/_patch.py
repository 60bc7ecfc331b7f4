"""Reading and replacing the private names of torch, Triton and FlyDSL, which any release of theirs may remove."""

import importlib
import re
import sys
from types import ModuleType
from typing import Any

from build_farm.model.errors import NotImportableError, UsageError

# The releases that CI or a GPU has run: the oldest and the newest.
SUPPORTED = {"torch": ("2.11", "2.13"), "triton": ("3.6", "3.9"), "flydsl": ("0.3.1", "0.5")}


class UnsupportedVersionError(NotImportableError, UsageError):
    """A library is too old or too new. A build reports it as a problem of the entry that needs the library."""

    def __init__(self, library: str, missing: str = "") -> None:
        version = getattr(sys.modules.get(library), "__version__", "of unknown version")
        cause = f"unsupported {library} {version}" + (f": `{missing}` not found" if missing else "")
        if library in SUPPORTED:
            cause += "; build-farm supports {} to {}".format(*SUPPORTED[library])
        super().__init__(cause, f"install a supported version of {library}", "unsupported")


def release_of(version: str) -> tuple[int, ...]:
    """Return the major and minor number of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_supported(library: ModuleType) -> bool:
    return is_supported_version(library.__name__, library.__version__)


def is_supported_version(library: str, version: str) -> bool:
    oldest, newest = map(release_of, SUPPORTED[library])
    return oldest <= release_of(version) <= newest


def is_importing_torch() -> bool:
    return bool(getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False))


def private(owner: Any, path: str) -> Any:
    """Return the attribute or submodule at the dotted `path`. Raises UnsupportedVersionError if it is gone."""
    value = owner
    try:
        for name in path.split("."):
            is_submodule = isinstance(value, ModuleType) and not hasattr(value, name)
            value = importlib.import_module(f"{value.__name__}.{name}") if is_submodule else getattr(value, name)
    except (AttributeError, ModuleNotFoundError):
        kind = owner if isinstance(owner, type) else type(owner)
        place = owner.__name__ if isinstance(owner, ModuleType) else f"{kind.__module__}.{kind.__qualname__}"
        raise UnsupportedVersionError(place.partition(".")[0], f"{place}.{path}") from None
    return value


def patch(owner: Any, name: str, replacement: Any) -> Any:
    """Replace an attribute, and return the original. Raises UnsupportedVersionError if there is none."""
    original = private(owner, name)
    setattr(owner, name, replacement)
    return original
