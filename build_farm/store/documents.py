"""The store's JSON documents, each of which carries its format version, and bounded decompression."""

from typing import TypeVar

import msgspec
import zstandard

from build_farm.model.encoding import canonical
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.model.release import FORMAT, RELEASE_FORMAT, Root, Shard

MAX_FRAME_BYTES = 2**29
REPAIR = "Fetch or build the release again to repair it."

T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True):
    format: int


def damaged(what: str, why: str) -> DamagedStoreError:
    return DamagedStoreError(f"{what} is damaged: {why}. {REPAIR}")


def check_format(version: int, what: str, newest: int = FORMAT) -> None:
    if version < 1:
        raise damaged(what, f"there is no format version {version}")
    if version > newest:
        raise NewerFormatError(
            f"{what} has format version {version}, and this build-farm reads up to version {newest}. "
            "Upgrade build-farm."
        )


def decode(data: bytes, kind: type[T], what: str, newest: int = FORMAT) -> T:
    try:
        version = msgspec.json.decode(data, type=Versioned).format
        check_format(version, what, RELEASE_FORMAT if kind in (Root, Shard) else newest)
        if kind is Shard and version == 1:
            from build_farm.store.format_1 import upgrade_shard

            return msgspec.convert(upgrade_shard(msgspec.json.decode(data)), kind)
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise damaged(what, str(error)) from None


def decode_if_valid(data: bytes | None, kind: type[T], what: str) -> T | None:
    """Decode for a writer, which may replace a damaged document but never a newer one. None if absent or damaged."""
    try:
        return decode(data, kind, what) if data is not None else None
    except DamagedStoreError:
        return None


def encode(document: object) -> bytes:
    return canonical(document).encode()


def decompress(frame: bytes, what: str) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= MAX_FRAME_BYTES:
            raise damaged(what, "its zstd frame claims an impossible size")
        return zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError as error:
        raise damaged(what, str(error)) from None
