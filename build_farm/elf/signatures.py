"""The types of a kernel's arguments, from the C++ types in a mangled name."""

import re
from collections.abc import Sequence

from build_farm.elf.code_object import Slot
from build_farm.model.arguments import parse_type
from build_farm.model.values import element_bytes

_SCALARS = {
    "bool": "u1",
    "char": "i8",
    "signed char": "i8",
    "short": "i16",
    "int": "i32",
    "long": "i64",
    "long long": "i64",
    "unsigned char": "u8",
    "unsigned short": "u16",
    "unsigned int": "u32",
    "unsigned long": "u64",
    "unsigned long long": "u64",
    "float": "fp32",
    "double": "fp64",
    **dict.fromkeys(("_Float16", "half", "__half", "c10::Half"), "fp16"),
    **dict.fromkeys(("std::bfloat16_t", "__bf16", "__nv_bfloat16", "__hip_bfloat16", "hip_bfloat16"), "bf16"),
    "c10::BFloat16": "bf16",
}
_POINTEES = _SCALARS | {
    **dict.fromkeys(("__nv_fp8_e4m3", "__hip_fp8_e4m3"), "fp8e4nv"),
    **dict.fromkeys(("__nv_fp8_e5m2", "__hip_fp8_e5m2"), "fp8e5"),
    "__hip_fp8_e4m3_fnuz": "fp8e4b8",
    "__hip_fp8_e5m2_fnuz": "fp8e5b16",
}
_QUALIFIERS = re.compile(r" (const|volatile|restrict|AS\d+)\b")


def demangle(symbol: str) -> str:
    """Return the C++ name of a symbol. It is empty if the symbol is not a mangled name."""
    if not symbol.startswith("_Z"):
        return ""
    import pycxxfilt

    try:
        return pycxxfilt.demangle(symbol) or ""
    except ValueError:
        return ""


def argument_type(cpp_type: str) -> str:
    """Spell a demangled type as a signature does. The result is empty for a class or an enum."""
    plain = _QUALIFIERS.sub("", cpp_type)
    if not plain.endswith(("*", "&")):
        return _SCALARS.get(plain, "")
    if plain[:-1] == "char" or plain[:-1] not in _POINTEES:
        return "pointer"
    return f"*{'k' if ' const' in cpp_type.rpartition(plain[-1])[0] else ''}{_POINTEES[plain[:-1]]}"


def type_bytes(text: str) -> int:
    if text.startswith("bytes<"):
        return int(text[len("bytes<") : -1])
    return 8 if text == "pointer" or text.startswith("*") else element_bytes(parse_type(text).element)


def fits(types: Sequence[str], slots: Sequence[Slot]) -> bool:
    """Whether there is a type for each slot, of its size. An empty type fits any."""
    pairs = zip(types, slots, strict=False)
    return len(types) == len(slots) and all(not text or type_bytes(text) == slot.size for text, slot in pairs)
