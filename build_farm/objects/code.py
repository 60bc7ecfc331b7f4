"""What we read from a code object, the same for both vendors."""

from msgspec import Struct

from build_farm.model.variants import Resources


class InvalidObjectError(ValueError):
    pass


class EntryPoint(Struct, frozen=True):
    # The (offset, size) of each argument that a launch passes.
    arguments: tuple[tuple[int, int], ...]
    # Static LDS only, and the most threads that the code allows.
    resources: Resources
    wave_size: int


class CodeObject(Struct, frozen=True):
    target: str
    entry_points: dict[str, EntryPoint]
    # Undefined symbols that the driver does not supply.
    unresolved: tuple[str, ...]
