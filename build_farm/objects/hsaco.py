"""AMD code objects, version 3 and later, as LLVM's AMDGPU usage guide describes them."""

import re
from typing import Any

import msgspec

from build_farm.model.variants import Resources
from build_farm.objects.code import CodeObject, EntryPoint, InvalidObjectError

_NT_AMDGPU_METADATA = 32


def read_hsaco(elf: Any) -> CodeObject:
    table = elf.get_section_by_name(".dynsym")
    if elf["e_type"] != "ET_DYN" or table is None:
        raise InvalidObjectError("it is not linked")
    symbols = [symbol for symbol in table.iter_symbols() if symbol.name]
    defined = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    metadata = _metadata(elf)
    # What precedes the architecture differs between LLVM releases.
    target = re.search(r"gfx[0-9a-f]+", metadata["amdhsa.target"])
    return CodeObject(
        target=target[0] if target else metadata["amdhsa.target"],
        entry_points={
            kernel[".name"]: _entry_point(kernel)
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


def _entry_point(kernel: Any) -> EntryPoint:
    return EntryPoint(
        arguments=tuple(
            (argument[".offset"], argument[".size"])
            for argument in kernel.get(".args", ())
            if not argument[".value_kind"].startswith("hidden_")  # The driver fills these in.
        ),
        resources=Resources(
            lds_bytes=kernel[".group_segment_fixed_size"],
            threads=kernel[".max_flat_workgroup_size"],
            registers=kernel[".vgpr_count"],
            spills=kernel.get(".vgpr_spill_count", 0),
            scratch_bytes=kernel[".private_segment_fixed_size"],
            scalar_registers=kernel[".sgpr_count"],
            scalar_spills=kernel.get(".sgpr_spill_count", 0),
        ),
        wave_size=kernel[".wavefront_size"],
    )
