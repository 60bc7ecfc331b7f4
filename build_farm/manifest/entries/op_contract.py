"""An op's `args`, `writes`, `dtypes` and `shapes`."""

import ast
import keyword
import re
from collections.abc import Collection
from collections.abc import Mapping as Keys

from build_farm.analysis.intervals import around, interval_of
from build_farm.manifest.document import Node
from build_farm.manifest.entries.call import read_shape
from build_farm.manifest.fields import Fields
from build_farm.model.errors import Position, did_you_mean
from build_farm.model.expressions import FUNCTIONS, parse_formula
from build_farm.model.ops import Contract, Tensor, size_given_by
from build_farm.model.shapes import ENDLESS, Shape, Values
from build_farm.model.values import ELEMENTS, element_of

_SUFFIXES = ("optional", "unaligned", "stride")
_RESERVED = ("dtype", "self", *FUNCTIONS)
_LANGUAGE = f"use names, numbers, + - * / // %, comparisons, and, or, not, and {', '.join(FUNCTIONS)}"
# Tensors are torch's, which has no such type.
_DTYPES = ELEMENTS - {"fp8e4b15"} | {"fp8"}


def read_contract(keys: Keys[str, Node], fields: Fields) -> Contract:
    before = len(fields.problems)
    shapes = _shapes(keys["shapes"], fields)
    variables, args = (fields.mapping(keys.get(key), f"`{key}`") for key in ("dtypes", "args"))
    dtypes = {name: _dtypes(node, fields) for name, node in variables.items.items()}
    sizes = {name: keys["shapes"].at for product in shapes for name in product}
    _check_names([sizes, variables.keys, args.keys], fields)

    written = {fields.text(node, "an item of `writes`") or "": node.at for node in fields.several(keys["writes"])}
    texts = {name: fields.text(node, f"`{name}`") or "" for name, node in args.items.items()}
    tensors = {
        name: _tensor(text, args.keys[name], name in written, dtypes, sizes, fields)
        for name, text in texts.items()
        if text != "fp32"
    }
    for name in written.keys() - tensors.keys():
        fields.note(written[name], f"`writes` names `{name}`, which is no tensor", did_you_mean(name, tensors))
    if not written:
        fields.note(keys["writes"].at, "`writes` is empty", "name the tensor that holds the result")
    contract = Contract(tuple(texts), tensors, dtypes, shapes)
    if len(fields.problems) == before:
        for name in dtypes.keys() - {tensor.dtype for tensor in tensors.values()}:
            fields.note(variables.keys[name], f"no tensor has the dtype `{name}`", "use it in `args`, or remove it")
        _check_sizes(contract, args.keys, keys["shapes"].at, fields)
    return contract


def read_expression(text: str, at: Position, known: Collection[str] | None, fields: Fields) -> str:
    """`known` is None where the names cannot be told yet."""
    try:
        names = parse_formula(text)[1]
        if any(isinstance(node, ast.Tuple) for node in ast.walk(ast.parse(text.strip()))):
            raise ValueError("it is not one value")
    except ValueError as error:
        fields.note(at, f"`{text}` is no expression: {error}", _LANGUAGE)
        return "1"
    for name in names.difference(known) if known is not None else ():
        fields.note(at, f"unknown name `{name}` in `{text}`", did_you_mean(name, known or ()))
    return text.strip()


def dtype_named(text: object) -> str | None:
    return "fp8" if text == "fp8" else element_of(text)


def _dtypes(node: Node, fields: Fields) -> tuple[str, ...]:
    items = fields.several(node)
    if not items:
        fields.note(node.at, "this dtype variable has no dtype", "list some, as in [bf16, fp16]")
    return tuple(dict.fromkeys(_dtype(fields.text(item, "a dtype") or "", item.at, (), fields) for item in items))


def _dtype(text: str, at: Position, variables: Collection[str], fields: Fields) -> str:
    if text not in variables and dtype_named(text) not in _DTYPES:
        fields.note(at, f"unknown dtype `{text}`", did_you_mean(text, [*variables, *_DTYPES]))
    return text if text in variables else dtype_named(text) or text


def _shapes(node: Node, fields: Fields) -> tuple[Shape, ...]:
    products = []
    for item in fields.several(node):
        product = read_shape(item, fields)
        for name, values in product.items():
            if values.others or not all(0 <= part.start < ENDLESS for part in values.parts):
                fields.note(item.at, f"the values of `{name}` must be whole numbers, 0 or more", "write, say, 1..8192")
                product[name] = Values.of([range(1, 2)])
        products.append(product)
        for name in product.keys() ^ products[0].keys():
            fields.note(item.at, f"not every item of `shapes` sets `{name}`", "set it in all")
    return tuple(products) or ({},)


def _check_names(scopes: list[Keys[str, Position]], fields: Fields) -> None:
    """dtype variables and arguments all stand in expressions, so no two may share a name."""
    seen = set()
    for name, at in (item for scope in scopes for item in scope.items()):
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or keyword.iskeyword(name) or name in _RESERVED:
            fields.note(at, f"`{name}` cannot be a name in an op", "choose another, of letters, digits and `_`")
        elif name in seen:
            fields.note(at, f"`{name}` names two things among `shapes`, `dtypes` and `args`", "rename one of them")
        seen.add(name)


def _tensor(
    text: str, at: Position, written: bool, dtypes: Collection[str], sizes: Collection[str], fields: Fields
) -> Tensor:
    def expressions(listed: str) -> tuple[str, ...]:
        return tuple(read_expression(item, at, sizes, fields) for item in _items(listed))

    found = re.fullmatch(r"([\w.]+) *\[([^\]]*)\](\.T)?((?::[^:]+)*)", text.strip())
    if not found:
        fields.note(at, f"`{text}` is no tensor, and no scalar", 'write it in quotes, as in "bf16[M, K]", or fp32')
        return Tensor("", ())
    shape, strides, flags = expressions(found[2]), tuple[str, ...](), set()
    if found[3]:
        # As in a trace: the transpose of a contiguous matrix that has the extents written.
        if len(shape) != 2:
            fields.note(at, "only a matrix can be transposed", "give `:stride(...)` instead")
        shape, strides = shape[::-1], ("1", *shape[1:])
    for suffix in map(str.strip, found[4].split(":")[1:]):
        if given := re.fullmatch(r"stride\((.*)\)", suffix):
            if len(strides := expressions(given[1])) != len(shape):
                fields.note(at, f"`{text}` has {len(shape)} extents and {len(strides)} strides", "give one for each")
        elif suffix in _SUFFIXES[:-1]:
            flags.add(suffix)
        else:
            fields.note(at, f"an op's tensor has no suffix `:{suffix}`", did_you_mean(suffix, _SUFFIXES))
    if written and (strides or "optional" in flags):
        fields.note(at, "a tensor that is written is contiguous, and not optional", "remove the suffix")
    return Tensor(_dtype(found[1], at, dtypes, fields), shape, strides, written, **dict.fromkeys(flags, True))


def _items(text: str) -> list[str]:
    """Split at the commas that no parentheses enclose."""
    items: list[str] = []
    for part in text.split(","):
        if items and items[-1].count("(") > items[-1].count(")"):
            items[-1] += f",{part}"
        elif part.strip():
            items.append(part)
    return items


def _check_sizes(contract: Contract, places: Keys[str, Position], at: Position, fields: Fields) -> None:
    inputs = [tensor for tensor in contract.tensors.values() if not (tensor.written or tensor.optional)]
    told = {found[0] for tensor in inputs for found in map(size_given_by, tensor.shape) if found}
    told.update(stride for tensor in inputs for stride in tensor.strides)
    if not inputs:
        fields.note(at, "the op reads no tensor that is always given", "add one: it tells the sizes and the device")
    for name in contract.covers[0].keys() - told if inputs else ():
        remedy = f"make `{name}`, or `{name} // 2` and the like, an extent of a tensor that is read and not optional"
        fields.note(at, f"no argument tells the size `{name}`", remedy)
    for product in contract.covers:
        sizes = {name: around(values.parts) for name, values in product.items()}
        for name, tensor in contract.tensors.items():
            for text in (*tensor.shape, *tensor.strides):
                try:
                    if (interval := interval_of(text, sizes)).factor is None or interval.least < 0:
                        raise ValueError("it may be negative, or no whole number")
                except (ArithmeticError, TypeError, ValueError, AttributeError) as error:
                    remedy = "divide with // or cdiv, or narrow `shapes`"
                    fields.note(places[name], f"`{text}` cannot be an extent or a stride: {error}", remedy)
