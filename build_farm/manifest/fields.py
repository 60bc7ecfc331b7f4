"""The nodes of a manifest, and typed reads of them. Reading continues after an error, to report them all."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from build_farm.model.errors import Code, ManifestError, Position, Problem, did_you_mean
from build_farm.model.manifest import Row, Setting
from build_farm.model.targets import TARGETS
from build_farm.model.values import DTYPES, Value, element_of, from_float

MAX_DEPTH = 32
MAX_NODES = 1_000_000
MAX_KEYS = 10_000
MAX_DIGITS = 100
MAX_ERRORS = 200


@dataclass(frozen=True, slots=True)
class Scalar:
    text: str
    value: Any
    at: Position


@dataclass(slots=True)
class Sequence:
    at: Position
    items: "list[Node]"


@dataclass(slots=True)
class Mapping:
    at: Position
    items: "dict[str, Node]" = field(default_factory=dict)
    keys: dict[str, Position] = field(default_factory=dict)


Node: TypeAlias = Scalar | Sequence | Mapping


def is_absent(node: Node | None) -> bool:
    return node is None or (isinstance(node, Scalar) and node.value is None)


def alternatives(node: Node) -> list[Node]:
    """A list's items. Any other node, null included, is a list of one."""
    return node.items if isinstance(node, Sequence) else [node]


def items_of(node: Node | None) -> list[Node]:
    """A list's items. Null is an empty list, and any other node is a list of one."""
    return alternatives(node) if node and not is_absent(node) else []


def fatal(code: Code, at: Position, cause: str, remedy: str, /, **details: object) -> ManifestError:
    """An error after which the work at hand cannot continue."""
    return ManifestError([Problem.of(code, at, cause, remedy, **details)])


def check_limit(count: int, limit: int, unit: str, at: Position) -> None:
    """Raise ManifestError if something has too many of its parts to be read."""
    if count > limit:
        raise fatal("over-limit", at, f"has more than the limit of {limit:,} {unit}", "split it", limit=limit)


def too_deep(at: Position) -> ManifestError:
    return fatal("over-limit", at, f"nests deeper than the limit of {MAX_DEPTH} levels", "flatten it", limit=MAX_DEPTH)


class TooManyErrorsError(Exception):
    """Stops the reading of a manifest. Each error costs a search for a hint, and nobody reads thousands."""


# Takes a variable of `env` and its value, and says why a manifest may not set that, if it may not.
WhyReserved = Callable[[str, str], str | None]


class Fields:
    """Reads the values of one manifest, and collects its problems. `what` names a value in messages."""

    def __init__(self, problems: list[Problem], folder: Path, why_reserved: WhyReserved) -> None:
        self.problems = problems
        self._most_problems = len(problems) + MAX_ERRORS
        self.why_reserved = why_reserved
        self.warnings: list[Problem] = []
        # The manifest's folder, as the user spelled it.
        self.folder = folder
        # The built-in targets, and those of `define_targets`.
        self.targets = dict(TARGETS)

    def warn(self, code: Code, at: Position, cause: str, remedy: str, /, **details: object) -> None:
        self.warnings.append(Problem.of(code, at, cause, remedy, **details))

    def error(self, code: Code, at: Position, cause: str, remedy: str, /, **details: object) -> None:
        if len(self.problems) >= self._most_problems:
            raise TooManyErrorsError
        self.problems.append(Problem.of(code, at, cause, remedy, **details))

    def invalid(self, at: Position, cause: str, remedy: str, /, **details: object) -> None:
        self.error("invalid-value", at, cause, remedy, **details)

    def unknown(self, at: Position, what: str, name: str, known: Iterable[str], remedy: str = "") -> None:
        self.error("not-found", at, f"unknown {what} `{name}`", did_you_mean(name, known, remedy), name=name)

    def is_within(self, count: int, limit: int, what: str, unit: str, at: Position) -> bool:
        """Check a limit, past which only this value is left unread."""
        if count > limit:
            cause = f"{what} has more than the limit of {limit:,} {unit}"
            self.error("over-limit", at, cause, f"use fewer {unit}", limit=limit)
        return count <= limit

    def mapping(self, node: Node | None, what: str) -> Mapping:
        if isinstance(node, Mapping):
            return node
        if node and not is_absent(node):
            self.invalid(node.at, f"{what} must be a mapping", "write `key: value` pairs", expected="mapping")
        return Mapping(node.at if node else Position("", 0))

    def text(self, node: Node, what: str) -> str:
        """A scalar's text, which is empty for null."""
        if isinstance(node, Scalar) and "\0" not in node.text:
            return "" if node.value is None else node.text
        remedy = "write a single value, in quotes if it has brackets"
        self.invalid(node.at, f"{what} must be text", remedy, expected="text")
        return ""

    def is_place(self, text: str, at: Position) -> bool:
        """Check that `text` has the form `MODULE:NAME`."""
        if re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*", text):
            return True
        remedy = "write `package.module:function` or `folder/file.py:function`"
        self.invalid(at, f"`{text}` does not name a kernel or function", remedy, value=text)
        return False

    def row(self, node: Node, what: str) -> Row:
        mapping = self.mapping(node, what)
        return Row({key: Setting(self.value(item), mapping.keys[key]) for key, item in mapping.items.items()}, node.at)

    def value(self, node: Node) -> Value:
        if isinstance(node, Sequence):
            return [self.value(item) for item in node.items]
        if isinstance(node, Mapping):
            return {key: self.value(item) for key, item in node.items.items()}
        if isinstance(node.value, float):
            return from_float(node.value)
        if isinstance(node.value, str) and re.fullmatch(r"[tg]l\.\w+", node.value):
            if element := element_of(node.value):
                return {"dtype": element}
            self.unknown(node.at, "dtype", node.value, (f"tl.{name}" for name in DTYPES))
        return node.value
