"""The values that a launch passes, in order. The build checks them against the ELF; the runtime packs them."""

from collections.abc import Sequence

from msgspec import Struct

from build_farm.model.arguments import Argument, Path, leaves, parse_type
from build_farm.model.variants import Descriptor

POINTER = "Q"
BF16 = "H"
_CODES = {"u1": "?", "fp16": "e", "bf16": BF16, "fp32": "f", "fp64": "d"}
_CODES |= {f"i{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)}
_CODES |= {f"u{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)}
TENSOR_MAP_BYTES = 128


class Passed(Struct, frozen=True):
    """A run-time argument, with the `struct` code of each slot that it fills."""

    path: Path
    type: str
    codes: tuple[str, ...]
    descriptor: Descriptor | None = None


def passed(arguments: Sequence[Argument], descriptors: Sequence[Descriptor]) -> list[Passed]:
    found, remaining = [], iter(descriptors)
    for path, leaf in leaves(arguments):
        if not isinstance(leaf, str):
            continue
        type_ = parse_type(leaf)
        if type_.kind == "descriptor":
            descriptor = next(remaining)
            found.append(Passed(path, leaf, _descriptor_codes(descriptor, len(type_.block)), descriptor))
        else:
            found.append(Passed(path, leaf, (POINTER if type_.kind == "pointer" else _CODES[type_.element],)))
    return found


def slot_codes(arguments: Sequence[Passed]) -> list[str]:
    """Two hidden pointers follow the arguments: the workspace, and a profiler's, which is always null."""
    return [*(code for argument in arguments for code in argument.codes), POINTER, POINTER]


def _descriptor_codes(descriptor: Descriptor, rank: int) -> tuple[str, ...]:
    if descriptor.kind == "parts":
        head = [POINTER, *"q" * 2 * rank, *"?" * len(descriptor.flags)]
    else:
        head = [f"{TENSOR_MAP_BYTES if descriptor.kind == 'tma' else len(descriptor.template) // 2}s"]
    return (*head, *"i" * rank, *"q" * rank)
