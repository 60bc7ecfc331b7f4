"""Clang's offload bundles: as files, plain or compressed, and in the `.hip_fatbin` section of a host binary."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

import zstandard
from elftools.elf.elffile import ELFFile

from build_farm.elf.code_object import InvalidObjectError

MAX_UNCOMPRESSED_BYTES = 4 * 2**30
_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_NOT_PADDING = re.compile(rb"[^\0]")
# What follows the magic, version and method, by version: the total size if any, the uncompressed size, and a hash.
_SIZES = {1: struct.Struct("<I8x"), 2: struct.Struct("<II8x"), 3: struct.Struct("<QQ8x")}
_ZLIB, _ZSTD = 0, 1


def is_bundle(data: bytes) -> bool:
    return data.startswith((_PLAIN, _COMPRESSED))


def unbundle(data: bytes) -> list[bytes]:
    """Return the device code in one or more bundles, in order. A linker joins those of several files with padding."""
    objects: list[bytes] = []
    end = 0
    try:
        while start := _NOT_PADDING.search(data, end):
            if data.startswith(_COMPRESSED, start.start()):
                bundle, end = _decompress(data, start.start())
                entries = list(_entries(bundle, 0))
            else:
                bundle, entries = data, list(_entries(data, start.start()))
                end = max(stop for _, _, stop in entries)
            objects += [bundle[at:stop] for id_, at, stop in entries if at < stop and not id_.startswith(b"host-")]
    except (struct.error, zlib.error, zstandard.ZstdError, OverflowError) as error:
        raise InvalidObjectError(f"its offload bundle is truncated or corrupt: {error}") from None
    return objects


def embedded_objects(binary: bytes) -> list[bytes]:
    """Return the AMD code objects in a host library, program or object file. One with no HIP code has none."""
    try:
        section = ELFFile(io.BytesIO(binary)).get_section_by_name(".hip_fatbin")
        bundles = section.data() if section else b""
    except Exception as error:  # pyelftools raises many exception types for invalid bytes.
        raise InvalidObjectError(f"it is not a valid ELF file: {error}") from error
    return unbundle(bundles)


def _entries(data: bytes, start: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the ID, start and end of each entry of the plain bundle at `start`, then an empty one after its header."""
    if not data.startswith(_PLAIN, start):
        raise InvalidObjectError(f"it has no offload bundle at byte {start:,}")
    (count,), at = struct.unpack_from("<Q", data, start + len(_PLAIN)), start + len(_PLAIN) + 8
    for _ in range(count):
        offset, size, id_bytes = struct.unpack_from("<3Q", data, at)
        at += 24 + id_bytes
        if max(at, start + offset + size) > len(data):
            raise InvalidObjectError("its offload bundle is truncated")
        yield data[at - id_bytes : at], start + offset, start + offset + size
    yield b"", at, at


def _decompress(data: bytes, start: int) -> tuple[bytes, int]:
    """Return the plain form of the compressed bundle at `start`, and where that one ends."""
    version, method = struct.unpack_from("<4xHH", data, start)
    if version not in _SIZES or method not in (_ZLIB, _ZSTD):
        raise InvalidObjectError(f"its compressed offload bundle is unsupported: version {version}, method {method}")
    *total, size = _SIZES[version].unpack_from(data, start + 8)
    if size > MAX_UNCOMPRESSED_BYTES:
        raise InvalidObjectError(f"its offload bundle has {size:,} bytes; the limit is {MAX_UNCOMPRESSED_BYTES:,}")
    body, end = start + 8 + _SIZES[version].size, start + total[0] if total else len(data)
    if method == _ZLIB:
        bundle = zlib.decompressobj().decompress(data[body:end], size + 1)
    else:
        bundle = zstandard.ZstdDecompressor().stream_reader(data[body:end]).read(size + 1)
    if len(bundle) != size or end <= body:
        raise InvalidObjectError("its compressed offload bundle is truncated or corrupt")
    return bundle, end
