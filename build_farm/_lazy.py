"""Public names that are imported on first use. Python's start, and a server's, pay only for what they call."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def lazy_attributes(namespace: dict[str, object], homes: dict[str, tuple[str, ...]]) -> Callable[[str], object]:
    def find(name: str) -> object:
        for module, names in homes.items():
            if name in names:
                return namespace.setdefault(name, getattr(import_module(module), name))
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    return find
