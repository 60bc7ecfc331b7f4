"""The translation unit of one variant: its macros, the user's file, and the name of the kernel."""

import re
from collections.abc import Mapping

from msgspec import Struct

from build_farm.model.manifest import PLACEHOLDER
from build_farm.model.targets import Backend
from build_farm.model.values import Config, Value, show_value

# It gives the type of a kernel with each enum replaced by the integer that is passed for it.
PROBE = """
namespace __build_farm {
template <class T, bool = __is_enum(T)> struct passed { using type = T; };
template <class T> struct passed<T, true> { using type = __underlying_type(T); };
template <class... A> __device__ void (*signature(void (*)(A...)))(typename passed<A>::type...);
}
"""
# The name under which messages show the entry's `function`.
FUNCTION_FILE = "<function>"

_COMMON_TYPES = {"u1": "bool", "fp32": "float", "fp64": "double"}
_COMMON_TYPES |= {f"{sign[0]}{bits}": f"{sign}{bits}_t" for sign in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES: dict[Backend, dict[str, str]] = {
    "hip": _COMMON_TYPES | {"fp16": "_Float16", "bf16": "__bf16"},
    "cuda": _COMMON_TYPES | {"fp16": "__half", "bf16": "__nv_bfloat16"},
}


class Source(Struct, frozen=True):
    """What the jobs of one entry share. Files and folders go by their names in the sandbox."""

    file: str
    function: str
    include: tuple[str, ...]
    flags: tuple[str, ...]
    # The arguments of `Includes`, and the digests that it gave.
    hints: tuple[str, ...]
    digest: str
    system_digest: str
    # The config key of each of a specialization's last arguments.
    keys: tuple[str, ...]
    # The kernel's parameters as its declaration names them. None if that cannot be read.
    names: tuple[str, ...] | None
    # For an op: the parameters that it writes.
    written: tuple[str, ...] = ()


def spelled(value: Value, backend: Backend) -> str:
    """Spell a config's value in C++. Raises ValueError if it has no such form."""
    match value:
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case str() if not re.search(r"[\n\r\0]|\\\s*$|//|/\*", re.sub(r'"[^"\n\r\0]*"', "", value)):
            return value
        case list():
            return ", ".join(spelled(item, backend) for item in value)
        case {"dtype": str(element)} if element in _TYPES[backend]:
            return _TYPES[backend][element]
        case {"constant": constant}:
            return spelled(constant, backend)
    raise ValueError(show_value(value))


def instance(function: str, config: Config, backend: Backend) -> str:
    """Fill the braces of `function`."""
    return PLACEHOLDER.sub(lambda match: spelled(config[match[1]], backend), function)


def unit(source: Source, config: Mapping[str, Value], backend: Backend) -> str:
    """Return the text that defines the macros and includes the user's file."""
    filling = set(PLACEHOLDER.findall(source.function))
    macros = {name: value for name, value in config.items() if name not in filling and value is not None}
    lines = [f"#define {name} {spelled(value, backend)}" for name, value in macros.items()]
    return "\n".join(['#line 1 "<config>"', *lines, f'#include "{source.file}"', f'#line 1 "{FUNCTION_FILE}"', ""])
