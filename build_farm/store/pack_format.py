"""The pack file format: zstd frames of related blobs, then an index that is searched in place."""

import bisect
import hashlib
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate

import zstandard
from msgspec import Struct

from build_farm.model.encoding import digest_of, hex_of, is_digest
from build_farm.model.errors import DamagedStoreError, UsageError
from build_farm.model.release import FORMAT
from build_farm.store.backends.remote import Remote
from build_farm.store.documents import MAX_FRAME_BYTES, check_format, damaged, decompress
from build_farm.store.pack_summary import decode_summary, encode_summary, key_of

_MAGIC = b"BFARMPAK"
_HEADER = struct.Struct("<8sI")  # magic, format version
_RECORD = struct.Struct("<32sIIII")  # SHA-256; the frame's offset and size; the blob's, inside the frame
_TRAILER = struct.Struct("<I")  # the number of records
# A pack with many blobs starts with its summary, in a skippable zstd frame: this magic, and the size.
_SKIPPABLE, _SKIPPABLE_MAGIC = struct.Struct("<II"), 0x184D2A50
_MIN_SUMMARIZED = 340  # A shorter index comes with the request that opens the pack.
_LEVEL = 19
# Every edit rewrites its kernel's shard, and on JSON the highest level takes long to gain little.
_QUICK_LEVEL, _LARGE_SHARD_BYTES = 9, 128 * 2**10
_SMALL_INDEX = 128  # records; reading so many costs no more than a few searches
_FRAMES_KEPT = 4
_FRAME_HEADER_BYTES = 18
CHUNK_BYTES = 16 * 2**20


class Place(Struct, frozen=True):
    """Where a blob is: its frame in the file, and its bytes in the decompressed frame."""

    offset: int
    size: int
    start: int
    length: int


class Frame(Struct, frozen=True):
    """Blobs that are compressed together: the start and length of each, by digest."""

    blobs: dict[str, tuple[int, int]]
    data: bytes

    def __len__(self) -> int:
        return len(self.data)


def compress(blobs: Sequence[bytes]) -> Frame:
    starts = list(accumulate(map(len, blobs), initial=0))
    if starts[-1] > MAX_FRAME_BYTES:
        raise UsageError(f"a code object or shard is over {MAX_FRAME_BYTES // 2**20} MiB. Split its entry or kernel.")
    spans = {digest_of(blob): (start, len(blob)) for blob, start in zip(blobs, starts, strict=False)}
    data = b"".join(blobs)
    is_large_shard = data.startswith(b"{") and len(data) > _LARGE_SHARD_BYTES
    return Frame(spans, zstandard.compress(data, _QUICK_LEVEL if is_large_shard else _LEVEL))


def encode_pack(frames: Sequence[Frame]) -> bytes:
    head = _HEADER.pack(_MAGIC, FORMAT)
    if sum(len(frame.blobs) for frame in frames) >= _MIN_SUMMARIZED:
        summary = encode_summary((len(frame), frame.blobs) for frame in frames)
        head += _SKIPPABLE.pack(_SKIPPABLE_MAGIC, len(summary)) + summary
    records, offset = [], len(head)
    for frame in frames:
        for digest, span in frame.blobs.items():
            records.append(_RECORD.pack(bytes.fromhex(hex_of(digest)), offset, len(frame.data), *span))
        offset += len(frame.data)
    body = (frame.data for frame in frames)
    return b"".join([head, *body, *sorted(records), _TRAILER.pack(len(records))])


class Pack:
    """An open pack. `name` is the SHA-256 of the file, in hex."""

    def __init__(self, name: str, store: Remote) -> None:
        self.name = name
        self._what = f"packs/{name}"
        if (file := store.open_pack(name)) is None:
            raise damaged(self._what, "it is missing")
        self.file = file
        self._frame = lru_cache(_FRAMES_KEPT)(lambda offset, size: decompress(file.read(offset, size), f"packs/{name}"))
        self._places: dict[str, Place] | None = None
        if file.size < _HEADER.size + _TRAILER.size:
            raise damaged(self._what, "it is truncated")
        self._head = file.read(0, _HEADER.size + _SKIPPABLE.size)
        magic, version = _HEADER.unpack_from(self._head)
        if magic != _MAGIC:
            raise damaged(self._what, "its header is invalid")
        if version > FORMAT and not self.is_intact():
            raise damaged(self._what, "it does not match its name")
        check_format(version, self._what)
        (self.count,) = _TRAILER.unpack(file.read(file.size - _TRAILER.size, _TRAILER.size))
        self._index = file.size - _TRAILER.size - self.count * _RECORD.size
        if self._index < _HEADER.size:
            raise damaged(self._what, "its index is truncated")

    def is_intact(self) -> bool:
        hasher = hashlib.sha256()
        for offset in range(0, self.file.size, CHUNK_BYTES):
            hasher.update(self.file.read(offset, CHUNK_BYTES))
        return hasher.hexdigest() == self.name

    def places(self) -> dict[str, Place]:
        """Read the whole index."""
        if self._places is None:
            index = self.file.read(self._index, self.count * _RECORD.size)
            if len(index) != self.count * _RECORD.size:
                raise damaged(self._what, "its index is truncated")
            self._places = {f"sha256:{key.hex()}": Place(*rest) for key, *rest in _RECORD.iter_unpack(index)}
        return self._places

    def find(self, digests: Collection[str]) -> dict[str, Place]:
        """Return the places of those of `digests` that this pack holds. A remote one is searched by its summary."""
        if self._places is None and self.file.remote and (summary := self._summary):
            return {digest: Place(*place) for digest in digests if (place := summary.get(key_of(digest)))}
        if self._places is None and not self.file.remote and len(digests) * _SMALL_INDEX < self.count:
            return {digest: at for digest in filter(is_digest, digests) if (at := self._search(digest))}
        places = self.places()
        return {digest: places[digest] for digest in places.keys() & digests}

    def share_index(self, twin: "Pack") -> None:
        """Take the index of another copy of this pack."""
        self._places = twin.places()

    def read(self, digest: str) -> bytes | None:
        """Read a blob and check its digest. None if this pack does not list it."""
        if (place := self.find([digest]).get(digest)) is None:
            return None
        try:
            return self.extract(self._frame(place.offset, place.size), digest, place)
        except DamagedStoreError:
            self._frame.cache_clear()
            raise

    def frame_length(self, offset: int) -> int:
        """Read the decompressed size of a frame from its header. 0 if that is damaged."""
        with suppress(zstandard.ZstdError):
            return zstandard.frame_content_size(self.file.read(offset, _FRAME_HEADER_BYTES))
        return 0

    def extract(self, frame: bytes, digest: str, place: Place) -> bytes:
        """Extract a blob from its decompressed frame, and check its digest."""
        blob = frame[place.start : place.start + place.length]
        if digest_of(blob) != digest:
            raise damaged(f"{digest} in {self._what}", "its bytes do not match its digest")
        return blob

    @cached_property
    def _summary(self) -> dict[str, tuple[int, int, int, int]]:
        if self.count < _MIN_SUMMARIZED:
            return {}
        magic, size = _SKIPPABLE.unpack_from(self._head, _HEADER.size)
        if magic != _SKIPPABLE_MAGIC:
            return {}
        return decode_summary(self.file.read(len(self._head), size), len(self._head) + size, self._what)

    def _search(self, digest: str) -> Place | None:
        wanted = bytes.fromhex(hex_of(digest))
        position = bisect.bisect_left(range(self.count), wanted, key=self._record)
        record = self._record(position) if position < self.count else b""
        return Place(*_RECORD.unpack(record)[1:]) if len(record) == _RECORD.size and record.startswith(wanted) else None

    def _record(self, position: int) -> bytes:
        return self.file.read(self._index + position * _RECORD.size, _RECORD.size)
