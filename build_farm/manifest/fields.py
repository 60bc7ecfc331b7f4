"""Typed reads of a document's nodes. A misfit is noted and reading goes on, so that all are reported at once."""

import re
from collections.abc import Collection

from build_farm.manifest.document import Mapping, Node, Scalar, Sequence
from build_farm.model.errors import Position, Problem, did_you_mean
from build_farm.model.manifest import Row, Setting
from build_farm.model.release import NAME_RULE, is_name
from build_farm.model.values import DTYPES, Value, element_of, from_float


def is_absent(node: Node | None) -> bool:
    return node is None or (isinstance(node, Scalar) and node.value is None)


class Fields:
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        self.warnings: list[Problem] = []

    def warn(self, at: Position, cause: str, remedy: str) -> None:
        self.warnings.append(Problem(at, cause, remedy))

    def note(self, at: Position, cause: str, remedy: str) -> None:
        self.problems.append(Problem(at, cause, remedy))

    def mapping(self, node: Node | None, what: str) -> Mapping:
        if isinstance(node, Mapping):
            return node
        if node and not is_absent(node):
            self.note(node.at, f"{what} must be a mapping", "write `key: value` pairs")
        return Mapping(node.at if node else Position("", 0))

    def record(
        self, node: Node | None, what: str, known: Collection[str], required: Collection[str] = ()
    ) -> dict[str, Node]:
        """A mapping with fixed keys. A misspelled key is read as the key it resembles, to spare echoes."""
        mapping, found = self.mapping(node, what), {}
        for key, value in mapping.items.items():
            if key in known:
                found[key] = value
            elif not key.startswith(("x-", ".")):
                remedy = did_you_mean(key, known)
                self.note(mapping.keys[key], f"unknown key `{key}` in {what}", remedy)
                if (meant := re.match(r"did you mean `(.*)`", remedy)) and meant[1] not in mapping.items:
                    found[meant[1]] = value
        if isinstance(node, Mapping) or (node and is_absent(node)):
            for key in required:
                if is_absent(found.get(key)):
                    self.note(mapping.at, f"{what} has no `{key}`", f"add `{key}: ...`")
        return found

    @staticmethod
    def several(node: Node | None) -> list[Node]:
        """A list's items. One item may stand for a list of one."""
        if isinstance(node, Sequence):
            return node.items
        return [node] if node and not is_absent(node) else []

    def text(self, node: Node | None, what: str) -> str | None:
        if node is None or is_absent(node):
            return None
        if isinstance(node, Scalar) and "\0" not in node.text:
            return node.text
        self.note(node.at, f"{what} must be text", "write a single value, in quotes if it has brackets")
        return None

    def name(self, node: Node | None) -> str | None:
        text = self.text(node, "`name`")
        if node and text is not None and not is_name(text):
            self.note(node.at, f"{text!r} cannot be a name", f"use {NAME_RULE}")
        return text

    def is_place(self, text: str, at: Position) -> bool:
        if re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*", text):
            return True
        remedy = "write `package.module:function` or `folder/file.py:function`"
        self.note(at, f"`{text}` does not name a kernel or function", remedy)
        return False

    def count(self, node: Node, what: str, least: int = 0) -> int | None:
        if isinstance(node, Scalar) and type(node.value) is int and node.value >= least:
            return node.value
        self.note(node.at, f"{what} must be a whole number, {least} or more", "write digits, with no unit")
        return None

    def row(self, node: Node, what: str) -> Row:
        mapping = self.mapping(node, what)
        settings = {key: Setting(self.value(item), mapping.keys[key]) for key, item in mapping.items.items()}
        return Row(settings, node.at)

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
            self.note(node.at, f"`{node.value}` is no dtype", did_you_mean(node.value, (f"tl.{n}" for n in DTYPES)))
        return node.value
