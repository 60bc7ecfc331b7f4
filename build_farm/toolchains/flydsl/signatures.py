"""Converts a @jit function's run-time arguments to a manifest's types, and those types to placeholder arguments."""

import re
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.compiler.jit_argument import JitArgumentRegistry, MemRefJitArg, PointerJitArg
from flydsl.compiler.protocol import JitArgument
from flydsl.expr import numeric

from build_farm._patch import private
from build_farm.model.arguments import BadTypeError, parse_type
from build_farm.model.values import TORCH_DTYPES, element_of

_SCALARS = {"u1": "Boolean", "bf16": "BFloat16", "fp8e4nv": "Float8E4M3FN", "fp8e5": "Float8E5M2"}
_SCALARS |= {f"fp{bits}": f"Float{bits}" for bits in (16, 32, 64)}
_SCALARS |= {f"{sign[0].lower()}{bits}": f"{sign}{bits}" for sign in ("Int", "Uint") for bits in (8, 16, 32, 64)}
_ELEMENTS = {name: element for element, name in _SCALARS.items()}
_EXTENTS = r"(?:\?|\?/\d+|\d+)(?:, *(?:\?|\?/\d+|\d+))*"
_TENSOR = re.compile(rf"tensor<(\w+)\[({_EXTENTS})\](?::stride\(({_EXTENTS})\))?(?::align\((\d+)\))?(:stride32)?>")
_FORMS = "write a type such as `tensor<bf16[?, ?]>`, `*fp32`, `i32` or `stream`"


def resolved(value: Any, annotation: Any) -> Any:
    """Wrap a value as FlyDSL does."""
    if isinstance(value, JitArgument):
        return value
    if isinstance(annotation, type) and issubclass(annotation, JitArgument):
        return annotation(value)
    wrap = JitArgumentRegistry.get(type(value))[0]
    if wrap is None:
        raise TypeError(f"FlyDSL cannot pass a {type(value).__name__}")
    return wrap(value)


def from_manifest(value: Any, annotation: Any) -> Any:
    """Convert an argument of a `call` entry: a tensor to a pointer where one is expected, and a type to a value."""
    if isinstance(value, torch.Tensor) and annotation is fx.Pointer:
        value = f"*{element_of(value.dtype) or value.dtype}"
    return placeholder(value) if isinstance(value, str) else value


def describe(argument: Any) -> str:
    if isinstance(argument, MemRefJitArg):
        return _describe_tensor(argument)
    if isinstance(argument, PointerJitArg):
        kind, alignment = argument.element_type, argument.alignment
        name = getattr(kind, "__name__", str(kind))
        natural = alignment == (getattr(kind, "width", 0) + 7) // 8
        if name in _ELEMENTS and (natural or alignment == 16):
            return f"*{_ELEMENTS[name]}{'' if natural else ':16'}"
        return f"pointer<{name}:align({alignment})>"
    return describe_type(type(argument)) or f"object<{type(argument).__qualname__}>"


def describe_type(kind: Any) -> str | None:
    """Return the type for an annotation that determines it, and otherwise None."""
    if kind is fx.Stream:
        return "stream"
    if isinstance(kind, type) and issubclass(kind, numeric.Numeric):
        element = _ELEMENTS.get(kind.__name__, "fp8")
        return f"scalar<{kind.__name__}>" if element.startswith("fp8") else element
    return None


def _describe_tensor(tensor: Any) -> str:
    def extents(values: tuple[int, ...]) -> str:
        return ", ".join(str(n) if n >= 0 else "?" if n == -1 else f"?/{-n}" for n in values)

    alignment, narrow, shape, strides = private(tensor, "__cache_signature__")()[2:]
    dtype = getattr(getattr(tensor, "dltensor", tensor), "dtype", "opaque")
    text = f"{element_of(dtype) or str(dtype).rpartition('.')[2]}[{extents(shape)}]"
    text += "" if list(strides) == _row_major(shape) else f":stride({extents(strides)})"
    text += "" if alignment == (tensor.element_bits + 7) // 8 else f":align({alignment})"
    return f"tensor<{text}{':stride32' if narrow else ''}>"


def _row_major(shape: Any) -> list[int]:
    strides = [1]
    for extent in reversed(shape[1:]):
        strides.insert(0, -1 if extent < 0 or strides[0] < 0 else extent * strides[0])
    return strides


def placeholder(text: str) -> Any:
    """Make an argument that compiles as `text` says, with no memory behind it. Raises BadTypeError."""
    if text == "stream":
        return fx.Stream(None)
    if match := _TENSOR.fullmatch(text):
        return _tensor(text, *match.groups())
    if match := re.fullmatch(r"pointer<(\w+):align\((\d+)\)>", text):
        return flyc.from_c_void_p(_numeric(text, match[1]), 0, assumed_align=int(match[2]))
    if match := re.fullmatch(r"scalar<(\w+)>", text):
        return _numeric(text, match[1])(0)
    if re.search(r"[<\[]", text):
        raise BadTypeError(text, "is not a supported type for a FlyDSL argument", _FORMS)
    type_ = parse_type(text)
    kind = _numeric(text, _SCALARS.get(type_.element, ""))
    if type_.kind == "pointer":
        return flyc.from_c_void_p(kind, 0, assumed_align=16 if type_.aligned else None)
    return kind(0)


def _numeric(text: str, name: str) -> Any:
    if not describe_type(kind := getattr(numeric, name, None)):
        raise BadTypeError(text, "has an element type that FlyDSL lacks", _FORMS)
    return kind


def _tensor(text: str, element: str, shape: str, strides: str | None, alignment: str | None, narrow: str | None) -> Any:
    def extents(listed: str) -> list[int]:
        return [-int(item.partition("/")[2] or 1) if "?" in item else int(item) for item in listed.split(",")]

    dtype, sizes = getattr(torch, TORCH_DTYPES.get(element, element), None), extents(shape)
    steps = extents(strides) if strides else _row_major(sizes)
    if not isinstance(dtype, torch.dtype) or len(steps) != len(sizes):
        raise BadTypeError(text, "is not a valid tensor", "give a dtype, and a stride for each dimension")
    empty = torch.empty_strided(list(map(abs, sizes)), list(map(abs, steps)), dtype=dtype, device="meta")
    tensor = flyc.from_torch_tensor(empty, assumed_align=int(alignment or 0) or None, use_32bit_stride=bool(narrow))
    try:
        for mark, values in ((tensor.mark_shape_dynamic, sizes), (tensor.mark_stride_dynamic, steps)):
            for at in (at for at, value in enumerate(values) if value < 0):
                mark(at, -values[at])
    except ValueError as error:
        raise BadTypeError(text, f"is not a valid tensor: {error}", _FORMS) from None
    return tensor
