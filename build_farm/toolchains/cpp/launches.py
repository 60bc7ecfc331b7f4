"""A compiled kernel's launch, with the types that the compiler gave its arguments."""

import math
from collections.abc import Iterator, Sequence

from build_farm.elf import Slot
from build_farm.elf.signatures import argument_type, demangle, fits
from build_farm.model.abi import RawLaunch, can_point_to
from build_farm.model.arguments import Argument, parse_type
from build_farm.model.cpp_names import split_function, split_list
from build_farm.model.values import element_bytes
from build_farm.model.variants import Failed, Specialization
from build_farm.toolchains.cpp.unit import Source


def launch_of(
    symbol: str, probe: str, slots: Sequence[Slot], source: Source, specialization: Specialization
) -> RawLaunch | Failed:
    """`probe` is the mangled name of a template instance whose first argument is the kernel's type."""
    signature = split_list(demangle(probe).partition("<")[2].removesuffix(">"))
    cpp_types = (signature and split_function(signature[0])[1]) or []
    types = list(map(argument_type, cpp_types))
    if not fits(types, slots):
        message = f"cannot match the parameters ({', '.join(cpp_types)}) with the {len(slots)} of the code object"
        return Failed("compile", message, message, "pass numbers, pointers and plain structs only")
    types = [type_ or f"bytes<{slot.size}>" for type_, slot in zip(types, slots, strict=True)]
    names = source.names if source.names and len(source.names) == len(slots) else ()
    passed = specialization.arguments[: len(specialization.arguments) - len(source.keys)]
    if passed and not names:
        message = f"the kernel has {len(slots)} parameters, and the op passes {len(passed)}"
        return Failed("compile", message, message, "declare each parameter with no macro")
    if wrong := list(_mismatches(names, passed, types, cpp_types, source.written)):
        return Failed("compile", "\n".join(wrong), wrong[0], "change the parameter's type, or the op's contract")
    block = tuple(specialization.options.get("block", ()))
    return RawLaunch(
        symbol=symbol,
        threads=math.prod(block or [0]),
        dynamic_lds_bytes=specialization.options.get("dynamic_lds_bytes", 0),
        offsets=tuple(slot.offset for slot in slots),
        slots=tuple(f"{slot.size}s" for slot in slots),
        types=tuple(types),
        names=names or tuple(f"arg{at}" for at in range(len(slots))),
        block=block,
    )


def _mismatches(
    names: Sequence[str], passed: Sequence[Argument], types: Sequence[str], shown: Sequence[str], written: Sequence[str]
) -> Iterator[str]:
    """Describe each parameter that cannot take what an op passes it."""
    for name, given, declared, cpp_type in zip(names, passed, types, shown, strict=False):
        if not _takes(declared, given):
            what = given if isinstance(given, str) else "no tensor"
            yield f"`{name}` has the type `{cpp_type}`, and the op passes {what}"
        elif name in written and declared.startswith("*k"):
            yield f"`{name}` has the type `{cpp_type}`, and the op writes it"


def _takes(declared: str, given: Argument) -> bool:
    wanted = parse_type(declared)
    if not isinstance(given, str):
        return declared == "pointer" or wanted.kind == "pointer"
    match wanted.kind, (actual := parse_type(given)).kind:
        case "pointer", "pointer":
            return can_point_to(wanted.element, actual.element)
        case "integer", "integer":
            return element_bytes(wanted.element) >= element_bytes(actual.element)
        case ("float", "float" | "integer") | ("bool", "integer"):
            return True
    return declared == "pointer" and actual.kind == "pointer"
