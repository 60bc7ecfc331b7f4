"""NVIDIA cubins. The attributes are those that `cuobjdump -elf` prints as EIATTR_*."""

import math
import struct
from collections import defaultdict
from typing import Any

from build_farm.elf.code_object import CodeObject, EntryPoint, InvalidObjectError, Slot
from build_farm.model.variants import Resources

_MAX_THREADS, _REQNTID, _FRAME_SIZE, _MIN_STACK_SIZE = 0x05, 0x10, 0x11, 0x12
_KPARAM_INFO, _REGCOUNT, _KPARAM_INFO_V2, _ANNOTATIONS = 0x17, 0x2F, 0x45, 0x55
_SIZED_FORMAT = 4
_SPILL_ANNOTATION = b"\x01\0\0\0"
_STO_CUDA_ENTRY = 0x10
_SYMBOL_BYTES, _ST_OTHER = 24, 5
_DRIVER_SYMBOLS = frozenset({"vprintf", "__assertfail", "malloc", "free"})
# From sm_90 on, a kernel's shared section starts with this much for the driver, outside the block's limit.
_RESERVED_SHARED = 1024


def read_cubin(elf: Any) -> CodeObject:
    if elf["e_type"] != "ET_EXEC":
        raise InvalidObjectError("it is not linked")
    sections = {section.name: section for section in elf.iter_sections()}
    flags = elf["e_flags"]
    capability = (flags >> 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else flags) & 0xFF
    table = sections[".symtab"].data()
    entry_points, unresolved = {}, []
    for index, symbol in enumerate(sections[".symtab"].iter_symbols()):
        if symbol["st_shndx"] != "SHN_UNDEF":
            if table[index * _SYMBOL_BYTES + _ST_OTHER] & _STO_CUDA_ENTRY:
                entry_points[symbol.name] = _entry_point(sections, symbol.name, index, capability)
        elif symbol["st_info"]["bind"] == "STB_GLOBAL" and symbol.name not in _DRIVER_SYMBOLS:
            unresolved.append(symbol.name)
    return CodeObject(f"sm_{capability}", entry_points, tuple(unresolved))


def _attributes(section: Any) -> defaultdict[int, list[bytes]]:
    data, at = section.data(), 0
    attributes: defaultdict[int, list[bytes]] = defaultdict(list)
    while at < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        at += 4
        if form == _SIZED_FORMAT:
            attributes[attribute].append(data[at : at + size])
            at += size
    return attributes


def _entry_point(sections: dict[str, Any], name: str, index: int, capability: int) -> EntryPoint:
    common, kernel = _attributes(sections[".nv.info"]), _attributes(sections[f".nv.info.{name}"])

    def number(attribute: int) -> int:
        return int(dict(struct.unpack("<II", item) for item in common[attribute]).get(index, 0))

    parameters = sorted(
        [(o, at, bits >> 18) for o, at, bits in (struct.unpack("<4xHHI", item) for item in kernel[_KPARAM_INFO])]
        + [struct.unpack("<4xHHH2x", item) for item in kernel[_KPARAM_INFO_V2]]
    )
    block = kernel[_REQNTID] or kernel[_MAX_THREADS]
    shared = sections[f".nv.shared.{name}"]["sh_size"] if f".nv.shared.{name}" in sections else 0
    # A stack frame does not imply a spill: printf's arguments live there too.
    spilled = any(item.startswith(_SPILL_ANNOTATION) for item in kernel[_ANNOTATIONS])
    return EntryPoint(
        arguments=tuple(Slot(offset, size) for _, offset, size in parameters),
        resources=Resources(
            lds_bytes=max(shared - _RESERVED_SHARED, 0) if capability >= 90 else shared,
            threads=math.prod(struct.unpack("<3I", block[0])) if block else 1024,
            registers=number(_REGCOUNT),
            spills=number(_FRAME_SIZE) // 4 if spilled else 0,
            scratch_bytes=max(number(_MIN_STACK_SIZE), number(_FRAME_SIZE)),
        ),
        wave_size=32,
        block=struct.unpack("<3I", kernel[_REQNTID][0]) if kernel[_REQNTID] else (),
    )
