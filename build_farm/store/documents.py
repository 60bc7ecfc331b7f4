"""The store's JSON documents, each of which carries its format version, and bounded decompression."""

from typing import TypeVar

import msgspec
import zstandard

from build_farm.model.encoding import canonical
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.model.release import FORMAT

MAX_FRAME_BYTES = 2**29
REPAIR = "Fetch or build the release again to repair it."

T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True):
    format: int


def damaged(what: str, why: str) -> DamagedStoreError:
    return DamagedStoreError(f"{what} is damaged: {why}. {REPAIR}")


def check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"{what} has format version {version}, and this build-farm reads up to version {FORMAT}. "
            "Upgrade build-farm."
        )


def decode(data: bytes, kind: type[T], what: str) -> T:
    try:
        check_format(msgspec.json.decode(data, type=Versioned).format, what)
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise damaged(what, str(error)) from None


def decode_if_sound(data: bytes | None, kind: type[T], what: str) -> T | None:
    """For a writer, who replaces a damaged document, but never a newer one."""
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
