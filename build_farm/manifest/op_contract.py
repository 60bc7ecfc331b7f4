"""An op's contract: its `args`, `writes`, `dtypes` and `shapes`."""

import ast
import keyword
import re
from collections.abc import Collection

from build_farm.analysis.intervals import around, interval_of
from build_farm.manifest.fields import Fields
from build_farm.manifest.keys import TEXT, Key, Section, list_of, located, mapping_of
from build_farm.manifest.notation import SHAPES, parse_tensor
from build_farm.model.errors import Position, did_you_mean
from build_farm.model.manifest import Setting
from build_farm.model.ops import Contract, Tensor, size_given_by
from build_farm.model.shapes import ENDLESS, Shape
from build_farm.model.shapes.expressions import FUNCTIONS, parse_formula
from build_farm.model.values import ELEMENTS, element_of

_RESERVED = ("dtype", "self", *FUNCTIONS)
_LANGUAGE = f"use names, numbers, + - * / // %, comparisons, and, or, not, and {', '.join(FUNCTIONS)}"
# An op takes torch's tensors, and torch has no fp8e4b15.
_DTYPES = ELEMENTS - {"fp8e4b15"} | {"fp8"}
_NAMES = list_of(located(TEXT), allow_empty=False)
CONTRACT_KEYS = {
    "args": Key('Each argument: a tensor such as "bf16[M, K]", or `fp32`.', mapping_of(TEXT), required=True),
    "writes": Key("The arguments that it writes.", _NAMES, required=True),
    "shapes": SHAPES._replace(required=True),
    "dtypes": Key("The dtypes that each variable may take.", mapping_of(_NAMES)),
}


def read_contract(keys: Section, fields: Fields) -> Contract:
    before, args, variables = len(fields.problems), keys["args"], keys["dtypes"]
    shapes = _checked_shapes(keys["shapes"], fields)
    dtypes = {
        name: tuple(dict.fromkeys(_dtype(item.value, item.at, (), fields) for item in listed.value))
        for name, listed in variables.items()
    }
    sizes = {name: Setting(None, keys.position("shapes")) for shape in shapes for name in shape}
    _check_names([*sizes.items(), *variables.items(), *args.items()], fields)

    written = {item.value: item.at for item in keys["writes"]}
    tensors = {
        name: _tensor(arg, name in written, dtypes, sizes, fields) for name, arg in args.items() if arg.value != "fp32"
    }
    for name in written.keys() - tensors.keys():
        fields.unknown(written[name], "output tensor", name, tensors)
    contract = Contract(tuple(args), tensors, dtypes, shapes)
    if len(fields.problems) == before and keys.invalid.isdisjoint(CONTRACT_KEYS):
        for name in dtypes.keys() - {tensor.dtype for tensor in tensors.values()}:
            cause = f"no tensor has the dtype `{name}`"
            fields.error("unused", variables[name].at, cause, "use it in `args`, or remove it", name=name)
        _check_sizes(contract, args, keys.position("shapes"), fields)
    return contract


def read_expression(text: str, at: Position, known: Collection[str] | None, fields: Fields) -> str:
    """Check an expression's syntax, and that it reads only `known` names, unless that is None."""
    try:
        names = parse_formula(text)[1]
        if any(isinstance(node, ast.Tuple) for node in ast.walk(ast.parse(text.strip()))):
            raise ValueError("it is not one value")
    except ValueError as error:
        fields.error("syntax", at, f"invalid expression `{text}`: {error}", _LANGUAGE, value=text)
        return "1"
    for name in names.difference(known) if known is not None else ():
        fields.error("not-found", at, f"unknown name `{name}` in `{text}`", did_you_mean(name, known or ()), name=name)
    return text.strip()


def dtype_named(text: object) -> str | None:
    return "fp8" if text == "fp8" else element_of(text)


def _dtype(text: str, at: Position, variables: Collection[str], fields: Fields) -> str:
    if text not in variables and dtype_named(text) not in _DTYPES:
        fields.unknown(at, "dtype", text, [*variables, *_DTYPES])
    return text if text in variables else dtype_named(text) or text


def _checked_shapes(items: tuple[Setting, ...], fields: Fields) -> tuple[Shape, ...]:
    for item in items:
        for name, values in item.value.items():
            if values.others or not all(0 <= part.start < ENDLESS for part in values.parts):
                cause = f"the values of `{name}` must be whole numbers, 0 or more"
                fields.invalid(item.at, cause, "write, say, 1..8192", name=name)
        for name in item.value.keys() ^ items[0].value.keys():
            fields.error(
                "missing-key", item.at, f"not every item of `shapes` sets `{name}`", "set it in all", name=name
            )
    return tuple(item.value for item in items) or ({},)


def _check_names(definitions: list[tuple[str, Setting]], fields: Fields) -> None:
    """Check the names of sizes, dtype variables and arguments, which share one scope in expressions."""
    seen = set()
    for name, setting in definitions:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or keyword.iskeyword(name) or name in _RESERVED:
            remedy = "choose another, of letters, digits and `_`"
            fields.invalid(setting.at, f"invalid or reserved name `{name}`", remedy, name=name)
        elif name in seen:
            cause = f"`{name}` names two things among `shapes`, `dtypes` and `args`"
            fields.error("duplicate", setting.at, cause, "rename one of them", name=name)
        seen.add(name)


def _tensor(arg: Setting, written: bool, dtypes: Collection[str], sizes: Collection[str], fields: Fields) -> Tensor:
    tensor, at = parse_tensor(arg.value, arg.at, ("optional", "unaligned"), fields), arg.at
    if tensor is None:
        return Tensor("", ())
    shape, strides = (
        tuple(read_expression(text, at, sizes, fields) for text in texts or ())
        for texts in (tensor.extents, tensor.strides)
    )
    if tensor.transposed:
        # With no strides, it is the transpose of a contiguous matrix that has the extents written, as in a call.
        if len(shape) != 2:
            fields.invalid(at, "only a matrix can be transposed", "give `:stride(...)` instead", value=arg.value)
        shape, strides = shape[::-1], strides or ("1", *shape[1:])
    if written and (strides or "optional" in tensor.flags):
        fields.invalid(at, "an output must be contiguous, and not optional", "remove the suffix", value=arg.value)
    return Tensor(
        _dtype(tensor.dtype, at, dtypes, fields), shape, strides, written, **dict.fromkeys(tensor.flags, True)
    )


def _check_sizes(contract: Contract, args: dict[str, Setting], at: Position, fields: Fields) -> None:
    """Check that the inputs give every size, and that every extent and stride is a whole number, 0 or more."""
    inputs = [tensor for tensor in contract.tensors.values() if not (tensor.written or tensor.optional)]
    inferred = {size[0] for tensor in inputs for size in map(size_given_by, tensor.shape) if size}
    inferred.update(stride for tensor in inputs for stride in tensor.strides)
    if not inputs:
        fields.invalid(at, "the op has no required input", "add one: it gives the sizes and the device", name="args")
    for name in contract.covers[0].keys() - inferred if inputs else ():
        remedy = f"make `{name}`, or `{name} // 2` and the like, an extent of a tensor that is read and not optional"
        fields.invalid(at, f"cannot infer `{name}` from the inputs", remedy, name=name)
    for shape in contract.covers:
        sizes = {name: around(values.parts) for name, values in shape.items()}
        for name, tensor in contract.tensors.items():
            for text in (*tensor.shape, *tensor.strides):
                try:
                    if (interval := interval_of(text, sizes)).factor is None or interval.least < 0:
                        raise ValueError("it may be negative or fractional")
                except (ArithmeticError, TypeError, ValueError, AttributeError) as error:
                    cause = f"`{text}` cannot be an extent or a stride: {error}"
                    fields.invalid(args[name].at, cause, "divide with // or cdiv, or narrow `shapes`", value=text)
