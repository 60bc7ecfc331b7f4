"""Read an HSACO or a cubin: its target, symbols, arguments and resources."""

import io

from build_farm.elf.code_object import CodeObject, EntryPoint, InvalidObjectError, Slot
from build_farm.elf.cubin import read_cubin
from build_farm.elf.hsaco import MACHINES, read_hsaco

__all__ = ["CodeObject", "EntryPoint", "InvalidObjectError", "Slot", "read_object", "target_in"]

_AMDGPU, _MACHINE_AT, _FLAGS_AT = b"\xe0\0", 18, 48


def target_in(data: bytes) -> str:
    """Return a code object's target. For most HSACOs it reads only the header, which is much faster."""
    is_amd = data.startswith(b"\x7fELF") and len(data) > _FLAGS_AT and data.startswith(_AMDGPU, _MACHINE_AT)
    return (is_amd and MACHINES.get(data[_FLAGS_AT])) or read_object(data).target


def read_object(data: bytes) -> CodeObject:
    from elftools.elf.elffile import ELFFile  # A light install lacks it, and still imports `disassembly`.

    try:
        elf = ELFFile(io.BytesIO(data))
        if elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"] > len(data):
            raise InvalidObjectError("it is truncated")
        if elf["e_machine"] == "EM_AMDGPU":
            return read_hsaco(elf)
        if elf["e_machine"] == "EM_CUDA":
            return read_cubin(elf)
        raise InvalidObjectError(f"it is for {elf['e_machine']}, not for a GPU")
    except InvalidObjectError:
        raise
    except Exception as error:  # pyelftools raises many exception types for invalid bytes.
        raise InvalidObjectError(f"it is not a valid ELF file: {error}") from error
