"""Compile-time values as plain data. docs/internals/stored-format.md lists the forms."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from build_farm.model.encoding import canonical

# None, bool, int, finite float and str are kept as they are, a tuple becomes a list, and a dict is tagged.
# Python holds 1 == True == 1.0, so compare values by `value_key`, never by `==`.
Value: TypeAlias = Any
Config: TypeAlias = dict[str, Value]

# Triton's short spelling of each element type, by the names that triton.language, torch and numpy give it.
DTYPES = {
    "bool": "u1",
    "int1": "u1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    **{f"float8{form}": f"fp8{form}" for form in ("e4nv", "e4b8", "e4b15", "e5", "e5b16")},
    "float8_e4m3fn": "fp8e4nv",
    "float8_e4m3fnuz": "fp8e4b8",
    "float8_e5m2": "fp8e5",
    "float8_e5m2fnuz": "fp8e5b16",
}
ELEMENTS = frozenset(DTYPES.values())
# torch's name for each dtype that a manifest may write. `fp8` is the target's own 8-bit float.
TORCH_DTYPES = {short: name for name, short in DTYPES.items() if not name.startswith(("float8e", "int1", "bool"))}
TORCH_DTYPES |= {"u1": "bool", "i1": "bool", "i16": "int16", "fp8": "fp8"}
TORCH_DTYPES |= {name: name for name in (*TORCH_DTYPES.values(), "float8_e8m0fnu", "float4_e2m1fn_x2")}


def element_of(dtype: object) -> str | None:
    """Triton's spelling of a torch, numpy or Triton dtype, or of its name."""
    name = str(dtype).rpartition(".")[2]
    return name if name in ELEMENTS else DTYPES.get(name)


def element_bytes(element: str) -> int:
    return next((bits // 8 for bits in (16, 32, 64) if element.lstrip("bfipu") == str(bits)), 1)


def from_float(number: float) -> Value:
    return number if math.isfinite(number) else {"float": repr(number)}


def value_key(value: object) -> str:
    """Return a key that is equal for values that compile alike, wherever they were imported from."""
    text = canonical(value)
    if '"ref":' not in text:
        return text
    import json

    def without_place(form: dict[str, Any]) -> dict[str, Any]:
        return {key: item for key, item in form.items() if key != "ref"} if "source" in form else form

    return canonical(json.loads(text, object_hook=without_place))


def agrees(part: Mapping[str, Value], whole: Mapping[str, Value]) -> bool:
    return all(name in whole and value_key(whole[name]) == value_key(value) for name, value in part.items())


def show_value(value: Value) -> str:
    match value:
        case list() | tuple() | {"list": _}:
            items = value["list"] if isinstance(value, dict) else value
            return f"[{', '.join(map(show_value, items))}]"
        case {"dtype": element}:
            return "tl." + next((n for n, e in DTYPES.items() if e == element and n != "bool"), str(element))
        case {"float": text} | {"file": text} | {"torch": text}:
            return str(text)
        case {"ref": place, "fields": fields}:
            return f"{place.rpartition(':')[2]}({show_config(fields, ', ')})"
        case {"ref": place, "member": member}:
            return f"{place.rpartition(':')[2]}.{member}"
        case {"ref": place}:
            return str(place)
        case dict():
            return f"{{{show_config(value, ', ')}}}"
    return repr(value)


def show_config(config: Mapping[str, Value], separator: str = " ") -> str:
    return separator.join(f"{name}={show_value(value)}" for name, value in config.items())
