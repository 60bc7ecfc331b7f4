"""Pack files: zstd frames of related blobs, then an index that is searched in place."""

import bisect
import hashlib
import struct
from collections.abc import Iterator, Sequence

import zstandard

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.errors import DamagedStoreError
from build_farm.model.release import FORMAT
from build_farm.store.documents import check_format, damaged, decompress
from build_farm.store.storage import OpenFile

_MAGIC = b"BFARMPAK"
_HEADER = struct.Struct("<8sI")  # magic, format version
_RECORD = struct.Struct("<32sIIII")  # SHA-256; the frame's offset and size; the blob's, inside the frame
_TRAILER = struct.Struct("<I")  # the number of records
_LEVEL = 19
_FRAMES_KEPT = 4
_CHUNK = 2**22


class Frame:
    """Blobs that are compressed together."""

    def __init__(self, blobs: Sequence[bytes]) -> None:
        self.blobs = [(hashlib.sha256(blob).digest(), len(blob)) for blob in blobs]
        self.data = zstandard.compress(b"".join(blobs), _LEVEL)


def encode_pack(frames: Sequence[Frame]) -> bytes:
    records, offset = [], _HEADER.size
    for frame in frames:
        start = 0
        for digest, size in frame.blobs:
            records.append(_RECORD.pack(digest, offset, len(frame.data), start, size))
            start += size
        offset += len(frame.data)
    body = (frame.data for frame in frames)
    return b"".join([_HEADER.pack(_MAGIC, FORMAT), *body, *sorted(records), _TRAILER.pack(len(records))])


class Pack:
    """An open pack. `name` is the SHA-256 of the file, in hex."""

    def __init__(self, name: str, file: OpenFile) -> None:
        self.name = name
        self._file = file
        self._what = f"packs/{name}"
        self._frames: dict[int, bytes] = {}
        if file.size < _HEADER.size + _TRAILER.size:
            raise damaged(self._what, "it is cut short")
        magic, version = _HEADER.unpack(file.read(0, _HEADER.size))
        if magic != _MAGIC:
            raise damaged(self._what, "it does not start as a pack does")
        if version > FORMAT and not self.is_intact():
            raise damaged(self._what, "it does not match its name")
        check_format(version, self._what)
        (self._count,) = _TRAILER.unpack(file.read(file.size - _TRAILER.size, _TRAILER.size))
        self._index = file.size - _TRAILER.size - self._count * _RECORD.size
        if self._index < _HEADER.size:
            raise damaged(self._what, "its index is cut short")

    def is_intact(self) -> bool:
        hasher = hashlib.sha256()
        for offset in range(0, self._file.size, _CHUNK):
            hasher.update(self._file.read(offset, _CHUNK))
        return hasher.hexdigest() == self.name

    def digests(self) -> Iterator[str]:
        index = self._file.read(self._index, self._count * _RECORD.size)
        return ("sha256:" + index[at : at + 32].hex() for at in range(0, len(index), _RECORD.size))

    def read(self, digest: str) -> bytes | None:
        """The blob, checked against its digest; None if this pack does not list it."""
        wanted = bytes.fromhex(hex_of(digest))
        position = bisect.bisect_left(range(self._count), wanted, key=self._record)
        record = self._record(position) if position < self._count else b""
        if len(record) != _RECORD.size or not record.startswith(wanted):
            return None
        _, offset, size, start, length = _RECORD.unpack(record)
        what = f"{digest} in {self._what}"
        blob = self._frame(offset, size, what)[start : start + length]
        if digest_of(blob) != digest:
            self._frames = {}
            raise damaged(what, "its bytes do not match its digest")
        return blob

    def _record(self, position: int) -> bytes:
        return self._file.read(self._index + position * _RECORD.size, _RECORD.size)

    def _frame(self, offset: int, size: int, what: str) -> bytes:
        frames = self._frames
        if offset in frames:
            return frames[offset]
        frame = decompress(self._file.read(offset, size), what)
        # Replaced, not changed, so that other threads need no lock.
        self._frames = dict([*frames.items(), (offset, frame)][-_FRAMES_KEPT:])
        return frame


def open_pack(name: str, file: OpenFile | None) -> Pack | DamagedStoreError:
    try:
        return Pack(name, file) if file else damaged(f"packs/{name}", "it is missing")
    except DamagedStoreError as error:
        return error
