"""A `call:` entry: a host function, with the arguments and shapes to trace it at."""

import math
import re

from build_farm.manifest import lookups
from build_farm.manifest.entries.common import COMMON_KEYS, COVERAGE_KEYS, FALLBACKS, Common, Kind, place_key
from build_farm.manifest.entries.winners import CALL_WINNERS
from build_farm.manifest.fields import Fields, Mapping, Node, Scalar, Sequence, alternatives, items_of
from build_farm.manifest.keys import BOOLEAN, ROW, TEXT, Key, Section, Type, list_of, mapping_of, text_where
from build_farm.manifest.notation import SHAPES, parse_tensor
from build_farm.model.calls import AnyOperand, Call, Collection, Operand, TensorOperand
from build_farm.model.errors import Position
from build_farm.model.manifest import CallEntry, CaptureEntry
from build_farm.model.shapes import MAX_POINTS, Shape, size
from build_farm.model.shapes.expressions import FUNCTIONS, parse_formula
from build_farm.model.values import TORCH_DTYPES

_ARITHMETIC = f"use shape variables, numbers, + - * / // %, and {', '.join(FUNCTIONS)}"
_PATTERN = 'write a pattern inside the folder, such as "*.so"'
# A build needs these for itself.
_NOT_CAPTURED = ("PATH", "PYTHONPATH", "TMPDIR")
_TOOL_VARIABLES = ("PATH", "CC", "CXX", "CUDA_HOME", "CUDA_PATH", "HIP_PATH", "ROCM_HOME", "ROCM_PATH")


def _is_pattern(text: str) -> bool:
    return bool(text.strip("/.")) and ".." not in text.split("/")


_KEYS = COMMON_KEYS | {
    "call": place_key("A host function, which is traced for the variants that it launches"),
    "args": Key('Named or positional arguments, such as "bf16[M, K]".', Type({"type": ["object", "array"]})),
    "kwargs": Key("Named arguments, beside a list in `args`.", Type(ROW.schema)),
    "shapes": SHAPES,
    "backward": Key("Also follow autograd from the outputs.", BOOLEAN),
    "data": Key("The values to try where host code reads a tensor's data.", Type({})),
    "winners": CALL_WINNERS,
    "capture": Key(
        "Variables that say where the library's own JIT builds, each with patterns of the files to keep as host code.",
        mapping_of(list_of(text_where(TEXT.schema, _is_pattern, "pattern", _PATTERN), allow_empty=False)),
    ),
    "fallbacks": FALLBACKS,
    **COVERAGE_KEYS,
}


def _read(keys: Section, common: Common, fields: Fields) -> list[CallEntry | CaptureEntry]:
    before, args, data = len(fields.problems), keys["args"], keys["data"]
    shapes = tuple(shape.value for shape in keys["shapes"]) or ({},)
    reader = _Operands(shapes, fields)
    positional = tuple(map(reader.alternatives, args.items)) if isinstance(args, Sequence) else ()
    named = fields.mapping(None if isinstance(args, Sequence) else args, "`args`").items
    named = named | fields.mapping(keys["kwargs"], "`kwargs`").items
    operands = {name: reader.alternatives(node) for name, node in named.items()}
    if not (args or keys["kwargs"]):
        operands = {name: (reader.formula(name, keys.at),) for name in sorted(set().union(*shapes))}

    places = data.items if isinstance(data, Mapping) else {"*": data}
    values = {place: tuple(map(reader.datum, items_of(node))) for place, node in places.items() if items_of(node)}

    if sum(map(size, shapes)) * math.prod(map(len, (*positional, *operands.values()))) > MAX_POINTS:
        cause = f"the entry makes more than the limit of {MAX_POINTS:,} calls"
        fields.error("over-limit", keys.at, cause, "narrow `shapes`", limit=MAX_POINTS)
    # Calling host code with invalid arguments would only repeat their errors.
    if len(fields.problems) > before or keys.invalid - {"targets"}:
        return []
    call = Call(positional, operands, shapes, bool(keys["backward"]), values)
    if "capture" in keys.nodes:
        return _capture_entries(keys, common, call, fields)
    winners = tuple(pin for pins in keys["winners"] for pin in pins)
    return [CallEntry(**common, call=call, fallbacks=keys["fallbacks"], winners=winners)]


def _capture_entries(keys: Section, common: Common, call: Call, fields: Fields) -> list[CallEntry | CaptureEntry]:
    before = len(fields.problems)
    if not keys["capture"]:
        remedy = 'name a variable, as in {MY_JIT_DIR: "*.so"}'
        fields.error("empty", keys.position("capture"), "`capture` is empty", remedy, name="capture")
    for name, setting in keys["capture"].items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name in _NOT_CAPTURED:
            remedy = "name the variable that says where the library builds"
            fields.invalid(setting.at, f"`capture` cannot use the variable `{name}`", remedy, name=name)
    for name in (name for name in ("fallbacks", "winners", *COVERAGE_KEYS) if keys[name]):
        cause, remedy = f"`{name}` does not apply with `capture`", "trace the kernels in a `call` entry of their own"
        fields.error("unsupported", keys.position(name), cause, remedy, name=name)
    shared: Common = common | {"setup": (), "generalize": False}
    entry = CaptureEntry(
        **shared,
        call=call,
        capture={name: setting.value for name, setting in sorted(keys["capture"].items())},
        modules=tuple(setting.value for setting in common["setup"]),
        tool_variables={
            name: value for name in _TOOL_VARIABLES if name not in common["env"] and (value := lookups.variable(name))
        },
    )
    return [] if len(fields.problems) > before else [entry]


class _Operands:
    def __init__(self, shapes: tuple[Shape, ...], fields: Fields) -> None:
        self._fields = fields
        # The variables that some shape sets, and those that all set.
        self._anywhere = {name for shape in shapes for name in shape}
        self._everywhere = self._anywhere.intersection(*shapes)

    def alternatives(self, node: Node) -> tuple[AnyOperand, ...]:
        if not alternatives(node):
            self._fields.error("empty", node.at, "empty list of alternatives", "to pass a list, write {list: []}")
        return tuple(map(self._operand, alternatives(node)))

    def formula(self, text: str, at: Position) -> Operand:
        try:
            for name in parse_formula(text)[1] - self._everywhere:
                if name in self._anywhere:
                    cause = f"not every item of `shapes` sets `{name}`"
                    self._fields.error("missing-key", at, cause, "set it in all", name=name)
                else:
                    self._fields.unknown(at, "shape variable", name, self._anywhere, "add it to `shapes`")
        except ValueError as error:
            self._fields.error("syntax", at, f"invalid shape expression `{text}`: {error}", _ARITHMETIC, value=text)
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
            self._fields.unknown(at, "dtype", name, TORCH_DTYPES)
        return name

    def _tensor(self, text: str, at: Position) -> AnyOperand:
        tensor = parse_tensor(text, at, ("unaligned", "large", "grad", "nograd"), self._fields)
        if tensor is None:
            return Operand("literal", None)
        dtype, flags = tensor.dtype, {flag.removeprefix("no"): flag != "nograd" for flag in tensor.flags}
        dtype = self.formula(dtype, at).value if dtype in self._anywhere else self._dtype(dtype, at)
        strides = None if tensor.strides is None else self._tuple(tensor.strides, at)
        return TensorOperand(dtype, self._tuple(tensor.extents, at), strides, tensor.transposed, **flags)

    def _tuple(self, items: list[str], at: Position) -> str:
        return str(self.formula(f"{', '.join(items)}," if items else "()", at).value)


KIND = Kind("call", _KEYS, _read)
