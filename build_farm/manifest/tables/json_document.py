"""Parses a JSON table into nodes that know their lines. `json` alone keeps no lines, and hides repeated keys."""

import json
import re
from collections.abc import Iterator
from typing import Any

from build_farm.manifest.fields import (
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_KEYS,
    MAX_NODES,
    Fields,
    Mapping,
    Node,
    Scalar,
    Sequence,
    check_limit,
    fatal,
    too_deep,
)
from build_farm.model.errors import Position

_MAX_KEY_LENGTH = 1000
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(\s*:)?')


def parse_json(text: str, path: str, fields: Fields) -> Node:
    """Return the file's tree. A value has the line of its key. Raises ManifestError."""
    start = Position(path, 1)
    check_limit(sum(map(text.count, ",[{")), MAX_NODES, "values", start)
    try:
        # An object becomes a tuple of its pairs, and a number its text's bytes, so that `node` can refuse a long one.
        tree = json.loads(text if text.strip() else "{}", object_pairs_hook=tuple, parse_int=str.encode)
    except json.JSONDecodeError as error:
        remedy = "check commas, quotes and brackets here; JSON has no comments and no trailing commas"
        raise fatal("syntax", Position(path, error.lineno), f"is not valid JSON: {error.msg}", remedy) from None
    except RecursionError:
        raise too_deep(start) from None
    positions = _key_positions(text, path)

    def node(value: Any, at: Position, level: int) -> Node:
        if not isinstance(value, tuple | list):
            return Scalar("", _scalar(value, at), at)
        if level > MAX_DEPTH:
            raise too_deep(at)
        if isinstance(value, list):
            return Sequence(at, [node(item, at, level + 1) for item in value])
        check_limit(len(value), MAX_KEYS, "keys in one object", at)
        mapping = Mapping(at)
        for key, item in value:
            key_at = next(positions)
            check_limit(len(key), _MAX_KEY_LENGTH, "characters in one key", key_at)
            if _scalar(key, key_at) in mapping.keys:
                cause = f"this `{key}` can never be chosen: line {key_at.line} replaces it"
                fields.warn("duplicate", mapping.keys[key], cause, "keep one of the two", name=key)
            mapping.items[key], mapping.keys[key] = node(item, key_at, level + 1), key_at
        return mapping

    return node(tree, start, 1)


def _key_positions(text: str, path: str) -> Iterator[Position]:
    line, seen = 1, 0
    for string in _STRING.finditer(text):
        if string[1]:
            line, seen = line + text.count("\n", seen, string.start()), string.start()
            yield Position(path, line)


def _scalar(value: Any, at: Position) -> Any:
    if isinstance(value, bytes):
        if len(value) > MAX_DIGITS:
            cause = f"this number has more than the limit of {MAX_DIGITS} digits"
            raise fatal("over-limit", at, cause, "check the value", limit=MAX_DIGITS)
        return int(value)
    if isinstance(value, str) and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise fatal("syntax", at, "is not valid JSON: a \\u escape is half of a surrogate pair", "remove the escape")
    return value
