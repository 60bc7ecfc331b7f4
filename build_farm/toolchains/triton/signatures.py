"""Binding a launch's arguments to a kernel's parameters, and classing them as Triton's JIT does.

Triton's own binder will not do. Its first call imports all of Gluon, which takes longer than loading 24
kernels; on AMD it imports torch; and its key takes `1`, `True` and `1.0` for the same.
"""

import dataclasses
import enum
import functools
import inspect
import struct
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import triton.language as tl
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import JITCallable

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES, Argument, Constant, Group
from build_farm.model.values import element_of
from build_farm.runtime.facts import extent_of
from build_farm.toolchains.triton.constants import encode
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.identity.libraries import is_native

# From a launch's arguments to a value for each parameter, and a key that is equal only where one variant serves.
Binder = Callable[..., tuple[tuple[Any, ...], tuple[Any, ...]]]

_TENSOR_TYPES: set[type] = set()
_FLOAT_BITS = struct.Struct("d").pack
_CONSTANT = "{0} if _bf_type({0}) is _bf_int else _bf_constant({0})"
_TENSOR = "({0}.dtype, ADDRESS & 15 == 0{1}) if _bf_type({0}) in _bf_tensors else "
_SIZE = ", _bf_extent({0}) <= _bf_small"
_INTEGER = "(2 if {0} == 1 else {0} & 15 == 0) if _bf_type({0}) is _bf_int and -0x80000000 <= {0} <= 0x7FFFFFFF else "


def binder_for(jit: Any, *, sized: bool, quick: Mapping[type, Callable[[Any], int]] | None = None) -> Binder:
    """Written out for this kernel's parameters: a loop over them would double the cost of a launch.

    `quick` has, for some types of tensor, a faster way than `data_ptr()` to an address of the same alignment.
    """
    address = "_bf_tensors[_bf_type({0})]({0})" if quick else "{0}.data_ptr()"
    tensor = _TENSOR.replace("ADDRESS", address)
    parameters = [p.replace(annotation=p.empty, default=p.empty) for p in jit.signature.parameters.values()]
    rest = inspect.Parameter("_bf_options", inspect.Parameter.VAR_KEYWORD)
    keys = [
        _CONSTANT.format(p.name)
        if p.is_constexpr
        else tensor.format(p.name, _SIZE.format(p.name) * sized) + _INTEGER.format(p.name) + f"_bf_other({p.name})"
        for p in jit.params
    ]
    values = "".join(f"{name}, " for name in jit.arg_names)
    key = "".join(f"({item}), " for item in keys)
    source = f"def bind{inspect.Signature([*parameters, rest])}: return ({values}), ({key}*_bf_options.items(),)"
    helpers = {
        "type": type,
        "int": int,
        "constant": _constant_key,
        "other": _other_key,
    }
    helpers |= {"tensors": quick or _TENSOR_TYPES, "extent": extent_of, "small": SMALL_BYTES}
    scope: dict[str, Any] = {f"_bf_{name}": value for name, value in helpers.items()}
    exec(source, scope)
    bind = scope["bind"]
    bind.__defaults__, bind.__kwdefaults__ = jit.fn.__defaults__, jit.fn.__kwdefaults__
    bind.__qualname__ = jit.__name__
    return bind  # type: ignore[no-any-return]


class _Itself:
    """A key that equals only a key of the same object, whatever that object's own `==` says."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Itself and other.value is self.value


def _constant_key(value: Any) -> object:
    """`==` will not do: it takes True for 1 and 0.0 for -0.0, and a class may define it as it likes."""
    kind: Any = type(value)
    if kind is bool or kind is int or kind is str or value is None or kind is FunctionType or kind is type:
        return kind, value
    if kind is float:
        return kind, _FLOAT_BITS(value)
    if kind is tl.dtype:
        return kind, value.name
    if kind is tl.constexpr:
        return kind, _constant_key(value.value)
    if kind is tuple or kind is list or (isinstance(value, tuple) and not getattr(value, "__dict__", None)):
        return kind, *map(_constant_key, value)
    if isinstance(value, JITCallable | type | enum.Enum) or (kind.__name__, kind.__module__) == ("dtype", "torch"):
        return _Itself(value)
    if _is_plain_dataclass(kind):
        return kind, *vars(value), *map(_constant_key, vars(value).values())
    identity = identify(value)
    return _Itself(value) if identity.gaps else (kind, identity.digest)


@functools.lru_cache(maxsize=1024)
def _is_plain_dataclass(kind: type) -> bool:
    """Whether `vars` has all that an instance holds."""
    has_more = (any(vars(base).get("__slots__", ())) or is_native(base) for base in kind.__mro__[:-1])
    return dataclasses.is_dataclass(kind) and "__slots__" not in vars(kind) and not any(has_more)


def _other_key(value: Any) -> object:
    if value is None or type(value) in (float, bool):
        return type(value)
    if isinstance(value, tuple):
        return type(value), *map(_other_key, value)
    if isinstance(value, tl.constexpr | JITCallable):
        return "constant", _constant_key(value)
    if _is_tensor(value):
        _TENSOR_TYPES.add(type(value))
    return repr(_classify(value, sized=True))


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "data_ptr") and hasattr(value, "dtype")


def argument_for(parameter: Any, value: Any, *, sized: bool) -> Argument:
    """What the JIT would assume of `value`. `sized` says that the target tells small tensors from large."""
    if parameter.is_constexpr:
        return Constant(encode(value))
    specialize = not parameter.do_not_specialize
    align = specialize and not parameter.do_not_specialize_on_alignment
    observed = _classify(value, sized, const=parameter.is_const, specialize=specialize, align=align)
    declared: str = parameter.annotation_type
    if not declared:
        return observed
    hints = observed.split(":")[1:] if isinstance(observed, str) else []
    if declared.startswith("*"):
        return declared + ":16" * ("16" in hints) + (":small" if "small" in hints else ":large") * sized
    return declared + ":16" * ("16" in hints and declared[0] in "iu" and declared != "u1")


def _classify(value: Any, sized: bool, *, const: bool = False, specialize: bool = True, align: bool = True) -> Argument:
    if value is None or isinstance(value, tl.constexpr | JITCallable):
        return Constant(encode(value))
    if isinstance(value, bool):
        return "u1"
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        if value == 1 and specialize:
            return Constant(1)
        base = "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
        return base + ":16" * (align and value % ALIGNMENT == 0)
    if isinstance(value, float):
        return "fp32"
    if isinstance(value, tuple):
        return Group(tuple(_classify(item, sized) for item in value), getattr(value, "_fields", ()))
    if _is_tensor(value) and (element := element_of(value.dtype)):
        size = ":small" if sized and specialize and extent_of(value) <= SMALL_BYTES else ":large" * sized
        return f"*{'k' * const}{element}{':16' * (align and value.data_ptr() % ALIGNMENT == 0)}{size}"
    # A descriptor, or something for which Triton has the right error.
    return str(native_specialize_impl(BaseBackend, value, const, False, False)[0])
