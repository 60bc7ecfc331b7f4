"""How a variant is launched, and the slots that its arguments fill. The build checks them against the ELF."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from build_farm.model.arguments import Argument, Path, Type, leaves, parse_type
from build_farm.model.capture import Capture
from build_farm.model.values import element_bytes

POINTER = "Q"
BF16 = "H"
_CODES = {"u1": "?", "fp16": "e", "bf16": BF16, "fp32": "f", "fp64": "d"}
_CODES |= {f"i{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)}
_CODES |= {f"u{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)}
TENSOR_MAP_BYTES = 128
MAX_HOST_FILE_BYTES = 500 * 2**20


class Descriptor(Struct, frozen=True, omit_defaults=True):
    """How a host tensor descriptor is passed: as an NVIDIA tensor map, an AMD TDM word, or taken apart."""

    kind: Literal["tma", "tdm", "parts"]
    block: tuple[int, ...] = ()
    # parts: the boolean properties that follow the strides.
    flags: tuple[str, ...] = ()
    # tma: arguments of cuTensorMapEncodeTiled.
    element_type: int = 0
    element_bytes: int = 0
    swizzle: int = 0
    packed: bool = False
    # tdm: the bytes that do not depend on the tensor, in hex.
    template: str = ""


class _Launch(Struct, frozen=True, omit_defaults=True, tag_field="is"):
    """All that is needed, beside the code object, to start a variant."""

    symbol: str
    # 0 where only the launch tells.
    threads: int
    dynamic_lds_bytes: int

    def flattened(self) -> dict[str, Any]:
        """The fields of every kind of launch, as `--json` and `launch.json` list them."""
        return {name: getattr(self, name) for name in (*_Launch.__struct_fields__, *_ABSENT)}


class DirectLaunch(_Launch, frozen=True):
    """The runtime packs the arguments, at these offsets of the ELF, and calls the driver."""

    offsets: tuple[int, ...]
    cluster: int = 1
    cooperative: bool = False
    early_start: bool = False


class TypedLaunch(DirectLaunch, frozen=True, tag="typed"):
    """The variant's argument types give the slots: see `slot_codes`."""

    workspace_bytes: int = 0
    workspace_alignment: int = 1
    descriptors: tuple[Descriptor, ...] = ()


class RawLaunch(DirectLaunch, frozen=True, tag="raw"):
    """A C++ or assembly kernel, which takes exactly the arguments that its ELF lists."""

    # The `struct` code of the argument at each offset. `P` is a pointer, and `8x` padding.
    slots: tuple[str, ...] = ()
    # The type and name of each argument that is not padding, if they are known. An empty type is unknown.
    types: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    # The work-group's size, where a `source` entry gives it.
    block: tuple[int, ...] = ()


class HostLaunch(_Launch, frozen=True, tag="host"):
    """Host code launches the object's kernels. Only the toolchain that made it can run it."""

    launcher: str
    # The function to call in it.
    entry: str


class HostFile(Struct, frozen=True):
    # Inside the folder in which it is restored.
    path: str
    digest: str
    size: int


class HostFiles(_Launch, frozen=True, kw_only=True, tag="files"):
    """Files of host code, each a blob of its own. Serving restores them, and the library that made them loads them."""

    symbol: str = ""
    threads: int = 0
    dynamic_lds_bytes: int = 0
    # Identifies their reader: `captured`, or a toolchain's name.
    folder: str
    files: tuple[HostFile, ...]
    # What a process must have in order to use them, such as a version of torch.
    requires: dict[str, str] = {}
    capture: Capture | None = None


Launch: TypeAlias = TypedLaunch | RawLaunch | HostLaunch | HostFiles
# What the CPU runs or unpickles, if anything.
HostCodeKind: TypeAlias = Literal["", "launcher", "files"]

# Callers of the API may read any kind's field on any launch. Where it does not apply, it has this value.
_ABSENT = {
    "offsets": (),
    "cluster": 1,
    "cooperative": False,
    "early_start": False,
    "workspace_bytes": 0,
    "workspace_alignment": 1,
    "descriptors": (),
    "launcher": "",
    "entry": "",
    "slots": (),
    "types": (),
    "names": (),
    "block": (),
}
for _name, _value in _ABSENT.items():
    setattr(_Launch, _name, _value)


class Passed(Struct, frozen=True):
    """A run-time argument, with the `struct` code of each slot that it fills."""

    path: Path
    type: str
    codes: tuple[str, ...]
    descriptor: Descriptor | None = None


def code_of(type_: Type) -> str:
    """The `struct` code of a pointer or a scalar."""
    return POINTER if type_.kind == "pointer" else _CODES[type_.element]


def passed(arguments: Sequence[Argument], descriptors: Sequence[Descriptor]) -> list[Passed]:
    result, remaining = [], iter(descriptors)
    for path, leaf in leaves(arguments):
        if not isinstance(leaf, str):
            continue
        type_ = parse_type(leaf)
        if type_.kind == "descriptor":
            descriptor = next(remaining)
            result.append(Passed(path, leaf, _descriptor_codes(descriptor, len(type_.block)), descriptor))
        else:
            result.append(Passed(path, leaf, (code_of(type_),)))
    return result


def can_point_to(pointee: str, element: str) -> bool:
    """Whether a C++ pointer may be given a tensor of `element`. Short integers often stand for fp8, fp16 or bf16."""
    if pointee == element or pointee == "u1" or pointee[0] not in "iu":
        return pointee == element
    return element_bytes(pointee) == element_bytes(element) and (element[0] in "iu" or element_bytes(element) <= 2)


def slot_codes(arguments: Sequence[Passed]) -> list[str]:
    """List all slots. The last two are hidden pointers: the workspace, and a profiler's, which is always null."""
    return [*(code for argument in arguments for code in argument.codes), POINTER, POINTER]


def _descriptor_codes(descriptor: Descriptor, rank: int) -> tuple[str, ...]:
    if descriptor.kind == "parts":
        head = [POINTER, *"q" * 2 * rank, *"?" * len(descriptor.flags)]
    else:
        head = [f"{TENSOR_MAP_BYTES if descriptor.kind == 'tma' else len(descriptor.template) // 2}s"]
    return (*head, *"i" * rank, *"q" * rank)
