"""The keys of a `call:` entry."""

import math
import re
from collections.abc import Mapping as Keys
from typing import Any

from build_farm.manifest.document import Mapping, Node, Scalar, Sequence
from build_farm.manifest.fields import Fields
from build_farm.model.calls import TORCH_DTYPES, AnyOperand, Call, Collection, Operand, TensorOperand
from build_farm.model.errors import Position, did_you_mean
from build_farm.model.expressions import FUNCTIONS, parse_formula
from build_farm.model.shapes import MAX_POINTS, Shape, Values, size
from build_farm.model.values import Value

CALL_KEYS = ("args", "kwargs", "shapes", "backward", "data")
_SUFFIXES = ("unaligned", "large", "grad", "nograd", "stride")
_ARITHMETIC = f"use shape variables, numbers, + - * / // %, and {', '.join(FUNCTIONS)}"


def read_call(keys: Keys[str, Node], at: Position, fields: Fields) -> Call:
    shapes = tuple(read_shape(node, fields) for node in fields.several(keys.get("shapes"))) or ({},)
    reader = _Operands(shapes, fields)
    args = keys.get("args")
    positional = tuple(map(reader.alternatives, args.items)) if isinstance(args, Sequence) else ()
    named = fields.mapping(None if isinstance(args, Sequence) else args, "`args`").items
    named = named | fields.mapping(keys.get("kwargs"), "`kwargs`").items
    operands = {name: reader.alternatives(node) for name, node in named.items()}
    if not {"args", "kwargs"} & keys.keys():
        names = sorted({name for product in shapes for name in product})
        operands = {name: (reader.formula(name, at),) for name in names}

    backward = getattr(keys.get("backward"), "value", "backward" in keys and None)
    if not isinstance(backward, bool):
        fields.note(keys["backward"].at, "`backward` must be true or false", "write `backward: true`")
    data = keys.get("data")
    places = data.items if isinstance(data, Mapping) else {"*": data} if data else {}
    values = {place: tuple(map(reader.datum, fields.several(node))) for place, node in places.items()}

    calls = sum(map(size, shapes)) * math.prod(map(len, (*positional, *operands.values())))
    if calls > MAX_POINTS:
        fields.note(at, f"the entry makes more than the limit of {MAX_POINTS:,} calls", "narrow `shapes`")
    return Call(positional, operands, shapes, bool(backward), {place: v for place, v in values.items() if v})


def read_shape(node: Node, fields: Fields) -> Shape:
    mapping, product = fields.mapping(node, "an item of `shapes`"), {}
    for name, values in mapping.items.items():
        items = values.items if isinstance(values, Sequence) else [values]
        if not name.isidentifier() or not items:
            fields.note(mapping.keys[name], f"`{name}` is no variable with values", "write, say, `M: 1..8192`")
        parts = [_values(item, fields) for item in items]
        ranges = [part for part in parts if isinstance(part, range)]
        product[name] = Values.of(ranges, (part for part in parts if not isinstance(part, range)))
    return product


def _values(node: Node, fields: Fields) -> range | Value:
    remedy = "write a number, `1..8192`, `16..8192 step 16`, or a list of those"
    if not isinstance(node, Scalar):
        fields.note(node.at, "a shape variable's values cannot be nested", remedy)
        return range(1, 2)
    if isinstance(node.value, str) and (".." in node.value or re.match(r"[-\d]", node.value)):
        found = re.fullmatch(r"(-?\d{1,18}) *\.\. *(-?\d{1,18})(?: +step +(\d{1,18}))?", node.value.strip())
        start, end, step = (int(text or 1) for text in found.groups()) if found else (1, 0, 1)
        if start <= end and step:
            return range(start, end + 1, step)
        fields.note(node.at, f"`{node.value}` is no range that holds a value", remedy)
    return range(node.value, node.value + 1) if type(node.value) is int else node.value


class _Operands:
    def __init__(self, shapes: tuple[Shape, ...], fields: Fields) -> None:
        self._fields = fields
        self._anywhere = {name for product in shapes for name in product}
        self._everywhere = self._anywhere.intersection(*shapes)

    def alternatives(self, node: Node) -> tuple[AnyOperand, ...]:
        items = node.items if isinstance(node, Sequence) else [node]
        if not items:
            self._fields.note(node.at, "a list is alternatives, and this has none", "for a list, write {list: []}")
        return tuple(map(self._operand, items))

    def formula(self, text: str, at: Position) -> Operand:
        try:
            for name in parse_formula(text)[1] - self._everywhere:
                if name in self._anywhere:
                    self._fields.note(at, f"not every item of `shapes` sets `{name}`", "set it in all")
                else:
                    remedy = did_you_mean(name, self._anywhere, "add it to `shapes`")
                    self._fields.note(at, f"unknown shape variable `{name}`", remedy)
        except ValueError as error:
            self._fields.note(at, f"`{text}` is no shape expression: {error}", _ARITHMETIC)
        return Operand("formula", text)

    def datum(self, node: Node) -> Operand:
        if isinstance(node, Scalar) and isinstance(node.value, str):
            return self.formula(node.value, node.at)
        return Operand("literal", self._fields.value(node))

    def _operand(self, node: Node) -> AnyOperand:
        if isinstance(node, Sequence):
            return Collection("list", {str(at): self._operand(item) for at, item in enumerate(node.items)})
        if isinstance(node, Mapping):
            return self._tagged(node)
        text = node.value
        if not isinstance(text, str):
            return Operand("literal", self._fields.value(node))
        if re.match(r"[\w.]+ *\[", text):
            return self._tensor(text, node.at)
        if re.fullmatch(r"tl\.\w+", text):
            return Operand("ref", f"triton.language:{text[3:]}")
        if text in self._anywhere:
            return self.formula(text, node.at)
        if text.startswith("torch.") or (text in TORCH_DTYPES and text != "bool"):
            return Operand("dtype", self._dtype(text, node.at))
        # Other text is a formula only if it reads a variable; "silu" stays text.
        words = set(re.findall(r"\w+", text))
        is_formula = words & self._anywhere and re.search(r"[-+*/%(]", text)
        return self.formula(text, node.at) if is_formula else Operand("literal", text)

    def _tagged(self, node: Mapping) -> AnyOperand:
        tag, value = next(iter(node.items.items())) if len(node.items) == 1 else ("", node)
        if tag in ("tuple", "list") and isinstance(value, Sequence):
            items = {str(at): self._operand(item) for at, item in enumerate(value.items)}
            return Collection("tuple" if tag == "tuple" else "list", items)
        if tag == "text" and isinstance(value, Scalar):
            return Operand("literal", value.text)
        if tag == "ref" and isinstance(value, Scalar) and self._fields.is_place(value.text, value.at):
            return Operand("ref", value.text)
        return Collection("dict", {key: self._operand(item) for key, item in node.items.items()})

    def _dtype(self, text: str, at: Position) -> str:
        name = text.removeprefix("torch.")
        if name not in TORCH_DTYPES:
            self._fields.note(at, f"unknown dtype `{text}`", did_you_mean(name, TORCH_DTYPES))
        return name

    def _tensor(self, text: str, at: Position) -> AnyOperand:
        found = re.fullmatch(r"([\w.]+) *\[([^\]]*)\](\.T)?((?::[^:]+)*)", text.strip())
        if not found:
            self._fields.note(at, f"`{text}` is no tensor", 'write it in quotes, as in "bf16[M, K]"')
            return Operand("literal", None)
        settings: dict[str, Any] = {"transposed": bool(found[3])}
        for suffix in map(str.strip, found[4].split(":")[1:]):
            if strides := re.fullmatch(r"stride\((.*)\)", suffix):
                settings["strides"] = self._tuple(strides[1], at)
            elif suffix in _SUFFIXES[:-1]:
                settings[suffix.removeprefix("no")] = suffix != "nograd"
            else:
                self._fields.note(at, f"a tensor has no suffix `:{suffix}`", did_you_mean(suffix, _SUFFIXES))
        dtype = self.formula(found[1], at).value if found[1] in self._anywhere else self._dtype(found[1], at)
        return TensorOperand(dtype, self._tuple(found[2], at), **settings)

    def _tuple(self, text: str, at: Position) -> str:
        return str(self.formula(f"{text.strip(' ,')}," if text.strip() else "()", at).value)
