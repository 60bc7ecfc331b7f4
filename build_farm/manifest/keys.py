"""Declarations of manifest keys. A key is declared once, and gives both its reader and its JSON Schema."""

from collections.abc import Callable
from typing import Any, NamedTuple

from build_farm.manifest.fields import Fields, Mapping, Node, Scalar, is_absent, items_of
from build_farm.model.errors import Position, closest, did_you_mean
from build_farm.model.manifest import Setting

Schema = dict[str, Any]


class Type(NamedTuple):
    """How a value is validated by an editor, and how it is read."""

    schema: Schema
    # The default leaves the node to the caller, for a value that depends on other keys.
    read: Callable[[Fields, Node, str], Any] = lambda fields, node, what: node
    # Makes the value of a key that is left out.
    default: Callable[[], Any] = lambda: None


class Key(NamedTuple):
    description: str
    type: Type
    required: bool = False


class Section(dict[str, Any]):
    """The value of each declared key of a mapping. Keys are read in the order of their declaration."""

    def __init__(self, keys: dict[str, Key], fields: Fields, node: Node, what: str) -> None:
        mapping = fields.mapping(node, what)
        self.at = node.at
        # The keys that were written, and the keys that have errors.
        self.nodes = {name: item for name, item in mapping.items.items() if name in keys}
        self.invalid: set[str] = set()
        for name, at in mapping.keys.items():
            if name not in keys and not name.startswith(("x-", ".")):
                fields.error("unknown-key", at, f"unknown key `{name}` in {what}", did_you_mean(name, keys), name=name)
                if meant := closest(name, keys):  # Read it as that key, to avoid follow-on errors.
                    self.nodes.setdefault(meant, mapping.items[name])
        for name, key in keys.items():
            before, self[name] = len(fields.problems), key.type.default()
            if key.required and is_absent(self.nodes.get(name)):
                self.invalid.add(name)
                if isinstance(node, Mapping) or is_absent(node):
                    fields.error("missing-key", node.at, f"{what} has no `{name}`", f"add `{name}: ...`", name=name)
            elif name in self.nodes:
                self[name] = key.type.read(fields, self.nodes[name], f"`{name}`")
            if len(fields.problems) > before:
                self.invalid.add(name)

    def position(self, name: str) -> Position:
        return self.nodes.get(name, self).at


def section_schema(keys: dict[str, Key]) -> Schema:
    """The schema of a mapping with fixed keys. Keys that start with `x-` or `.` are free, to hold anchors."""
    required = [name for name, key in keys.items() if key.required]
    return {
        "type": "object",
        "properties": {name: {"description": key.description, **key.type.schema} for name, key in keys.items()},
        "patternProperties": {r"^(x-|\.)": {}},
        "additionalProperties": False,
    } | ({"required": required} if required else {})


def section(keys: dict[str, Key]) -> Type:
    return Type(section_schema(keys), lambda fields, node, what: Section(keys, fields, node, what), dict)


def list_of(item: Type, *, allow_empty: bool = True) -> Type:
    """A list, read as a tuple. A single item needs no brackets."""

    def read(fields: Fields, node: Node, what: str) -> tuple[Any, ...]:
        if not (allow_empty or items_of(node)):
            fields.error("empty", node.at, f"{what} is empty", "list at least one item", name=what.strip("`"))
        return tuple(item.read(fields, child, what) for child in items_of(node))

    # Unlike `anyOf`, `if` points an editor's error at the item that has it.
    return Type({"if": {"type": "array"}, "then": {"items": item.schema}, "else": item.schema}, read, tuple)


def mapping_of(item: Type) -> Type:
    """A mapping with free keys, read as a Setting for each."""

    def read(fields: Fields, node: Node, what: str) -> dict[str, Setting]:
        mapping = fields.mapping(node, what)
        return {key: Setting(item.read(fields, mapping.items[key], f"`{key}`"), at) for key, at in mapping.keys.items()}

    return Type({"type": "object", "additionalProperties": item.schema}, read, dict)


def located(item: Type) -> Type:
    """A value with its position, read as a Setting."""
    return Type(item.schema, lambda fields, node, what: Setting(item.read(fields, node, what), node.at))


def integer(least: int = 0) -> Type:
    def read(fields: Fields, node: Node, what: str) -> int:
        if isinstance(node, Scalar) and type(node.value) is int and node.value >= least:
            return node.value
        cause = f"{what} must be a whole number, {least} or more"
        fields.invalid(node.at, cause, "write digits, with no unit", expected="integer", minimum=least)
        return least

    return Type({"type": "integer", "minimum": least}, read)


def _boolean(fields: Fields, node: Node, what: str) -> bool | None:
    if isinstance(node, Scalar) and type(node.value) is bool:
        return node.value
    fields.invalid(node.at, f"invalid {what}", "write true or false", expected="boolean")
    return None


def text_where(schema: Schema, is_valid: Callable[[str], object], noun: str, remedy: str) -> Type:
    """Text that must pass a check."""

    def read(fields: Fields, node: Node, what: str) -> str:
        before, text = len(fields.problems), fields.text(node, what)
        if len(fields.problems) == before and not is_valid(text):
            fields.invalid(node.at, f"invalid {noun} {text!r}", remedy, value=text)
        return text

    return Type(schema, read, str)


TEXT = Type({"type": "string"}, Fields.text, str)
BOOLEAN = Type({"type": "boolean"}, _boolean)
SCALAR = Type({"type": ["string", "number", "boolean", "null"]})
ROW = Type({"type": "object"}, Fields.row)
