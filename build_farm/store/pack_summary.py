"""A large pack's summary: its index at a fifth of the size, for readers that must download it.

It knows a blob by the start of its digest. That is enough to find one, since every blob is checked once it is read.
"""

from collections.abc import Iterable, Mapping

import msgspec
import zstandard

from build_farm.store.documents import damaged, decompress

_KEY_BYTES = 8

# For each frame: its size, and for each of its blobs the key, the gap before it, and its length.
_Frames = list[tuple[int, bytes, list[int], list[int]]]


def key_of(digest: str) -> str:
    return digest.removeprefix("sha256:")[: 2 * _KEY_BYTES]


def encode_summary(frames: Iterable[tuple[int, Mapping[str, tuple[int, int]]]]) -> bytes:
    """Each frame is given as its size, and the start and length of its blobs by digest."""
    rows: _Frames = []
    for size, blobs in frames:
        digests, gaps, end = sorted(blobs, key=blobs.__getitem__), [], 0
        for start, length in map(blobs.__getitem__, digests):
            gaps.append(start - end)
            end = start + length
        rows.append((size, bytes.fromhex("".join(map(key_of, digests))), gaps, [blobs[it][1] for it in digests]))
    return zstandard.compress(msgspec.msgpack.encode(rows))


def decode_summary(data: bytes, offset: int, what: str) -> dict[str, tuple[int, int, int, int]]:
    """Return each key's place: the frame's offset and size, and the blob's. The first frame is at `offset`."""
    places = {}
    try:
        for size, keys, gaps, lengths in msgspec.msgpack.decode(decompress(data, what), type=_Frames):
            end = 0
            for key, gap, length in zip(keys.hex(" ", -_KEY_BYTES).split(), gaps, lengths, strict=True):
                places[key] = offset, size, end + gap, length
                end += gap + length
            offset += size
    except (msgspec.DecodeError, ValueError):
        raise damaged(what, "its summary is invalid") from None
    return places
