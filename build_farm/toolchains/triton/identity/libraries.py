"""Which code an identity knows by its name alone, and which of that code can be trusted to have no hidden input."""

import os
import sys
from types import FunctionType
from typing import Any

import triton

from build_farm.toolchains.triton.identity.version_1 import is_library

# The results of these depend on the arguments alone; in Triton's case also on its version, settings and target.
_PURE = frozenset(
    {"builtins", "abc", "array", "bisect", "cmath", "collections", "copy", "dataclasses", "enum", "fractions"}
    | {"functools", "heapq", "itertools", "json", "math", "numbers", "operator", "re", "string", "struct", "textwrap"}
    | {"types", "typing"}
)
_PURE_IN_TRITON = (
    "triton.language.",
    "triton.experimental.gluon.",
    "triton.runtime.jit.",
    "triton.backends.compiler.",
    "triton.compiler.errors.",
    "triton._utils.",
    "triton._C.libtriton.ir.",
    "triton._C.libtriton.gluon_ir.",
)
_PURE_ELSEWHERE = frozenset({"torch.dtype", "torch.finfo", "torch.iinfo", "numpy.finfo", "numpy.iinfo"})
# With these functions and attributes, code reaches what it does not name, or what an identity leaves out.
_REFLECTIVE_FUNCTIONS = frozenset(
    {"globals", "eval", "exec", "open", "input", "id", "hash", "dir", "__import__"}
    | {"get_type_hints", "get_args", "get_origin"}
)
REFLECTIVE_ATTRIBUTES = frozenset(
    {"__globals__", "__closure__", "__code__", "__doc__", "__file__", "__module__", "__qualname__", "__subclasses__"}
    | {"__builtins__", "__annotations__", "__args__", "__origin__", "__metadata__", "__orig_bases__", "cache_info"}
)
_TRITON = os.path.dirname(triton.__file__) + os.sep
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def module_of(definition: Any) -> str:
    """The module that a function or class was written in. `functools.wraps` does not hide it."""
    if isinstance(definition, FunctionType):
        return str(definition.__globals__.get("__name__"))
    return str(getattr(definition, "__module__", None))


def is_in_triton(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_TRITON)


def is_from_library(definition: FunctionType | type) -> bool:
    """Whether Triton, torch, NumPy or the standard library defines this. A module's name alone does not prove it."""
    module = module_of(definition)
    if not is_library(module):
        return False
    if module.startswith("triton"):
        return isinstance(definition, type) or is_in_triton(definition)
    if isinstance(definition, type) and is_pure(module, definition.__name__) and not is_native(definition):
        # A class from `make_dataclass` or `new_class` gives the module that made it as its own.
        return getattr(sys.modules.get(module), definition.__name__, None) is definition
    return True


def is_native(cls: type) -> bool:
    """Whether a class is written in C, so that its instances may hold state outside their attributes."""
    return not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_pure(module: str, name: str = "") -> bool:
    """Whether a library's module, or one member of it, has no input that an identity lacks."""
    if module.partition(".")[0] == "triton":
        return f"{module}.".startswith(_PURE_IN_TRITON) or (module == "triton" and bool(name))
    if module.partition(".")[0].lstrip("_") in _PURE:
        return name not in _REFLECTIVE_FUNCTIONS and (module, name) != ("builtins", "")
    return f"{module}.{name}" in _PURE_ELSEWHERE
