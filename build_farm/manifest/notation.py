"""The notations that calls and ops share: shapes such as `1..8192 step 16`, and tensors such as `bf16[M, K].T`."""

import re
from typing import NamedTuple

from build_farm.manifest.fields import Fields, Node, Scalar, alternatives
from build_farm.manifest.keys import SCALAR, Key, Type, list_of, located, mapping_of
from build_farm.model.errors import Position
from build_farm.model.shapes import Shape, Values
from build_farm.model.values import Value

_MAX_TENSOR_LENGTH = 2000


def _shape(fields: Fields, node: Node, what: str) -> Shape:
    mapping, shape = fields.mapping(node, f"an item of {what}"), {}
    for name, at in mapping.keys.items():
        parts = [_range_or_value(item, name, fields) for item in alternatives(mapping.items[name])]
        if not name.isidentifier() or not parts:
            fields.invalid(at, f"invalid or empty shape variable `{name}`", "write, say, `M: 1..8192`", name=name)
        ranges = [part for part in parts if isinstance(part, range)]
        shape[name] = Values.of(ranges, (part for part in parts if not isinstance(part, range)))
    return shape


def _range_or_value(node: Node, name: str, fields: Fields) -> range | Value:
    remedy = "write a number, `1..8192`, `16..8192 step 16`, or a list of those"
    if not isinstance(node, Scalar):
        fields.invalid(node.at, "a shape variable's values cannot be nested", remedy, name=name)
        return range(1, 2)
    if isinstance(node.value, str) and (".." in node.value or re.match(r"[-\d]", node.value)):
        match = re.fullmatch(r"(-?\d{1,18}) *\.\. *(-?\d{1,18})(?: +step +(\d{1,18}))?", node.value.strip())
        first, last, step = (int(text or 1) for text in match.groups()) if match else (1, 0, 1)
        if first <= last and step:
            return range(first, last + 1, step)
        fields.invalid(node.at, f"invalid or empty range `{node.value}`", remedy, name=name, value=node.value)
    return range(node.value, node.value + 1) if type(node.value) is int else node.value


SHAPES = Key(
    "Each is the product of its variables' values: numbers, `1..8192`, `16..8192 step 16`, or lists of those.",
    list_of(located(Type(mapping_of(list_of(SCALAR)).schema, _shape))),
)


class TensorText(NamedTuple):
    """The parts of `dtype[extents].T:stride(strides):flag`, as they are written."""

    dtype: str
    extents: list[str]
    transposed: bool
    strides: list[str] | None
    flags: list[str]


def parse_tensor(text: str, at: Position, allowed: tuple[str, ...], fields: Fields) -> TensorText | None:
    """Split a tensor's text into its parts. `allowed` are the flags that it may have."""
    if not fields.is_within(len(text), _MAX_TENSOR_LENGTH, "this tensor", "characters", at):
        return None
    match = re.fullmatch(r"([\w.]+) *\[([^\]]*)\](\.T)?((?::[^:]+)*)", text.strip())
    if not match:
        fields.error("syntax", at, f"invalid tensor `{text}`", 'write it in quotes, as in "bf16[M, K]"', value=text)
        return None
    extents, strides, flags = _split(match[2]), None, []
    for suffix in map(str.strip, match[4].split(":")[1:]):
        if given := re.fullmatch(r"stride\((.*)\)", suffix):
            strides = _split(given[1])
        elif suffix in allowed:
            flags.append(suffix)
        else:
            fields.unknown(at, "tensor suffix", suffix, (*allowed, "stride"))
    if strides is not None and len(strides) != len(extents):
        cause = f"`{text}` has {len(extents)} extents and {len(strides)} strides"
        fields.invalid(at, cause, "give one stride for each extent", value=text)
    elif match[3] and strides and len(set(strides)) == len(strides) == 2:
        # A call applies the strides before it transposes, and an op after.
        transposed = f"{match[1]}[{extents[1]}, {extents[0]}]"
        in_call, in_op = (f"{transposed}:stride({', '.join(order)})" for order in (strides[::-1], strides))
        cause = f"`{text}` means `{in_call}` in a call, but `{in_op}` in an op"
        fields.warn("ambiguous", at, cause, "write the one that you mean, without `.T`", call=in_call, op=in_op)
    return TensorText(match[1], extents, bool(match[3]), strides, flags)


def _split(text: str) -> list[str]:
    """Split at the commas that are outside parentheses."""
    items: list[str] = []
    for part in text.split(","):
        if items and items[-1].count("(") > items[-1].count(")"):
            items[-1] += f",{part}"
        elif part.strip():
            items.append(part)
    return [item.strip() for item in items]
