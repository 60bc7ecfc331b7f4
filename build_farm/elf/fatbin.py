"""NVIDIA's fat binaries, in the `.nv_fatbin` section of a host binary."""

import io
import struct

import zstandard
from elftools.elf.elffile import ELFFile

from build_farm.elf.code_object import InvalidObjectError

_MAGIC = struct.pack("<I", 0xBA55ED50)
# After the magic and a version: the size of this header, and that of the entries.
_HEADER = struct.Struct("<6xHQ")
# The kind, the sizes of this header, of the padded and of the compressed payload, the flags, the uncompressed size.
_ENTRY = struct.Struct("<H2xIQI20xQ8xQ")
_CUBIN, _LZ4, _ZSTD = 2, 0x2000, 0x8000


def embedded_cubins(binary: bytes) -> list[bytes] | None:
    """Return the cubins in a host library. With only PTX there are none, and with no CUDA code the result is None."""
    try:
        section = ELFFile(io.BytesIO(binary)).get_section_by_name(".nv_fatbin")
        return _cubins(section.data()) if section else None
    except Exception as error:  # Each of the three libraries has exceptions of its own.
        raise InvalidObjectError(f"its fat binary is truncated or corrupt: {error}") from error


def _cubins(data: bytes) -> list[bytes]:
    cubins, end = [], 0
    while (start := data.find(_MAGIC, end)) >= 0:
        header_bytes, size = _HEADER.unpack_from(data, start)
        at = start + max(header_bytes, _HEADER.size)
        end = at + size
        while at < end:
            kind, header_bytes, size, compressed, flags, uncompressed = _ENTRY.unpack_from(data, at)
            at += max(header_bytes, _ENTRY.size)
            payload, at = data[at : at + (compressed or size)], at + size
            if kind == _CUBIN and flags & _LZ4:
                import lz4.block  # Every worker imports this module, and few meet LZ4.

                cubins.append(lz4.block.decompress(payload, uncompressed))
            elif kind == _CUBIN and flags & _ZSTD:
                cubins.append(zstandard.decompress(payload, uncompressed))
            elif kind == _CUBIN:
                cubins.append(payload)
    return cubins
