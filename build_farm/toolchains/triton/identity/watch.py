"""Notices that something which an identity was computed from has changed in this process."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

Reader = Callable[[], Iterable[Any]]


class Watch:
    """Compares by `is`, since equal values may compile differently."""

    def __init__(self) -> None:
        self._variables: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._readers: list[Reader] = []
        self.accept_changes()

    def __bool__(self) -> bool:
        return bool(self._variables or self._readers)

    def variable(self, namespace: dict[str, Any], name: str) -> None:
        """Watch one name, which need not be bound. This costs far less than a reader."""
        self._variables[id(namespace), name] = namespace, name

    def items(self, *readers: Reader) -> None:
        self._readers += readers

    def accept_changes(self) -> None:
        """Compare with the present state from now on."""
        self._namespaces = tuple(namespace for namespace, _ in self._variables.values())
        self._names = tuple(name for _, name in self._variables.values())
        self._values = tuple(map(dict.get, self._namespaces, self._names))
        self._items = self._read()

    def holds(self) -> bool:
        return all(map(operator.is_, map(dict.get, self._namespaces, self._names), self._values)) and self.items_hold()

    def variables(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Each namespace and name, with the object that it must have."""
        return list(zip(self._namespaces, self._names, self._values, strict=True))

    @property
    def has_items(self) -> bool:
        return bool(self._readers)

    def items_hold(self) -> bool:
        if not self._readers:
            return True
        items = self._read()
        return len(items) == len(self._items) and all(map(operator.is_, items, self._items))

    def _read(self) -> list[Any]:
        items: list[Any] = []
        for read in self._readers:
            items += read()
            items.append(read)
        return items
