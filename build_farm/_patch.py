"""Reading and replacing the private names of torch, Triton and FlyDSL, which any release of theirs may remove."""

import sys
from typing import Any

from build_farm.model.errors import UsageError

# The releases that CI or a GPU has run: the oldest and the newest.
SUPPORTED = {"torch": ("2.11", "2.13"), "triton": ("3.6", "3.9"), "flydsl": ("0.3.1", "0.5")}


def private(owner: Any, path: str) -> Any:
    """Return the attribute at the dotted `path` of a module or class. Raises UsageError if it is gone."""
    value = owner
    try:
        for name in path.split("."):
            value = getattr(value, name)
    except AttributeError:
        place = owner.__name__ if isinstance(owner, type(sys)) else f"{owner.__module__}.{owner.__qualname__}"
        library = place.partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "of unknown version")
        remedy = "Install {} {} to {}.".format(library, *SUPPORTED[library]) if library in SUPPORTED else ""
        raise UsageError(f"unsupported {library} {version}: it has no `{place}.{path}`. {remedy}".strip()) from None
    return value


def patch(owner: Any, name: str, replacement: Any) -> Any:
    """Replace an attribute of a module or class, and return the original. Raises UsageError if there is none."""
    original = private(owner, name)
    setattr(owner, name, replacement)
    return original
