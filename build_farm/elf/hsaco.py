"""AMD code objects, version 3 and later, as LLVM's AMDGPU usage guide describes them."""

import re
import struct
from typing import Any

import msgspec

from build_farm.elf.code_object import CodeObject, EntryPoint, InvalidObjectError, Slot
from build_farm.model.variants import Resources

_NT_AMDGPU_METADATA = 32
# EF_AMDGPU_MACH, which the driver uses. Hand-written metadata often names no target.
MACHINES = {0x30: "gfx908", 0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950", 0x41: "gfx1100", 0x46: "gfx1101"}
MACHINES |= {0x47: "gfx1102", 0x48: "gfx1200", 0x4E: "gfx1201", 0x49: "gfx1250"}


def read_hsaco(elf: Any) -> CodeObject:
    table = elf.get_section_by_name(".dynsym")
    if elf["e_type"] != "ET_DYN" or table is None:
        raise InvalidObjectError("it is not linked")
    symbols = [symbol for symbol in table.iter_symbols() if symbol.name]
    defined = {symbol.name: symbol for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    metadata = _metadata(elf)
    # What precedes the architecture differs between LLVM releases.
    named = re.search(r"gfx[0-9a-f]+(-[0-9a-f]+)?(-generic|-strict)?", metadata.get("amdhsa.target", ""))
    machine = elf["e_flags"] & 0xFF
    return CodeObject(
        target=MACHINES.get(machine) or (named[0] if named else f"the AMD machine {machine:#x}"),
        entry_points={
            kernel[".name"]: _entry_point(kernel, _declared(elf, defined[kernel[".symbol"]]))
            for kernel in metadata["amdhsa.kernels"]
            if kernel[".symbol"] in defined
        },
        unresolved=tuple(s.name for s in symbols if s.name not in defined and s["st_info"]["bind"] != "STB_WEAK"),
    )


def _metadata(elf: Any) -> Any:
    for section in elf.iter_sections("SHT_NOTE"):
        for note in section.iter_notes():
            if note["n_name"] == "AMDGPU" and note["n_type"] == _NT_AMDGPU_METADATA:
                return msgspec.msgpack.decode(note["n_descdata"])
    raise InvalidObjectError("it has no AMDGPU metadata note")


def _declared(elf: Any, descriptor: Any) -> tuple[int, ...]:
    """Read the LDS and scratch sizes in the kernel descriptor. The hardware reads these, whatever the metadata says."""
    section = elf.get_section(descriptor["st_shndx"])
    elf.stream.seek(section["sh_offset"] + descriptor["st_value"] - section["sh_addr"])
    return struct.unpack("<2I", elf.stream.read(8))


def _entry_point(kernel: Any, declared: tuple[int, ...]) -> EntryPoint:
    return EntryPoint(
        arguments=tuple(
            Slot(argument[".offset"], argument[".size"], argument.get(".name", ""), _kind(argument))
            for argument in kernel.get(".args", ())
            if not argument[".value_kind"].startswith("hidden_")  # The driver fills these in.
        ),
        resources=Resources(
            lds_bytes=max(kernel[".group_segment_fixed_size"], declared[0]),
            threads=kernel[".max_flat_workgroup_size"],
            registers=kernel[".vgpr_count"],
            spills=kernel.get(".vgpr_spill_count", 0),
            scratch_bytes=max(kernel[".private_segment_fixed_size"], declared[1]),
            scalar_registers=kernel[".sgpr_count"],
            scalar_spills=kernel.get(".sgpr_spill_count", 0),
        ),
        wave_size=kernel[".wavefront_size"],
        block=tuple(kernel.get(".reqd_workgroup_size", ())),
        argument_bytes=kernel[".kernarg_segment_size"],
    )


def _kind(argument: Any) -> str:
    return "pointer" if argument[".value_kind"] == "global_buffer" else str(argument.get(".value_type", ""))
