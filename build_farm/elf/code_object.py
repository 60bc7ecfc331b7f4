"""What we read from a code object, the same for both vendors."""

from msgspec import Struct

from build_farm.model.variants import Resources


class InvalidObjectError(ValueError):
    pass


class Slot(Struct, frozen=True):
    """An argument that a launch passes. `kind` is `pointer`, a scalar type such as `f32`, or empty if unknown."""

    offset: int
    size: int
    name: str = ""
    kind: str = ""


class EntryPoint(Struct, frozen=True):
    arguments: tuple[Slot, ...]
    # Static LDS only, and the most threads that the code allows.
    resources: Resources
    wave_size: int
    # The work-group size that the code requires, if it does.
    block: tuple[int, ...] = ()
    # The size of the argument segment that the code declares; 0 if it declares none.
    argument_bytes: int = 0


class CodeObject(Struct, frozen=True):
    target: str
    entry_points: dict[str, EntryPoint]
    # Undefined symbols that the driver does not supply.
    unresolved: tuple[str, ...]
