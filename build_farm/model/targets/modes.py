"""The modes of AMD's target features, such as `xnack-`, in a GPU's name and in a code object."""

from collections.abc import Collection, Iterable

# A GPU runs with each on or off, and a code object may need one of the two modes.
FEATURES = ("sramecc", "xnack")
# In an ELF header. The runtime reads these too, and has no ELF reader.
_ABI_VERSION_AT, _MACHINE_AT, _FLAGS = 8, 18, slice(48, 52)
_AMDGPU, _ABI_OF_VERSION_3 = b"\xe0\0", 1
# Each feature's place in e_flags. Version 3 has one bit. Later ones have two: unsupported, any, off or on.
_BITS_IN_VERSION_3 = {"sramecc": 9, "xnack": 8}
_BITS = {"sramecc": 10, "xnack": 8}


def modes_in(text: str) -> tuple[str, ...]:
    """Return the modes that an architecture's name spells out, as `gfx942:sramecc+:xnack-` does."""
    return tuple(part for part in text.strip().lower().split(":")[1:] if part.endswith(("+", "-")))


def modes_needed(code: bytes) -> tuple[str, ...]:
    """Return the modes that a GPU must run in to load a code object."""
    if not code.startswith(_AMDGPU, _MACHINE_AT):
        return ()
    flags = int.from_bytes(code[_FLAGS], "little")
    if code[_ABI_VERSION_AT] == _ABI_OF_VERSION_3:
        return tuple(name + "-+"[flags >> bit & 1] for name, bit in _BITS_IN_VERSION_3.items())
    return tuple(name + "-+"[flags >> bit & 1] for name, bit in _BITS.items() if flags >> bit & 2)


def overlaid(modes: Iterable[str], overrides: Collection[str]) -> tuple[str, ...]:
    features = {mode[:-1] for mode in overrides}
    return tuple(sorted({*overrides, *(mode for mode in modes if mode[:-1] not in features)}))


def contradiction(needed: Iterable[str], modes: Collection[str]) -> tuple[str, str] | None:
    """Return a mode that a code object needs, and the opposite one that its GPU runs in."""
    return next(((need, mode) for need in needed for mode in modes if need != mode and need[:-1] == mode[:-1]), None)
