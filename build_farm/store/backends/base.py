"""The contract between a store and the place where its files lie."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from build_farm.model.errors import StoreError

# What a remote may make us read. A pack closes far below the second.
MAX_DOCUMENT_BYTES = 64 * 2**20
MAX_PACK_BYTES = 2**30

Change = Callable[[bytes | None], bytes]


class UnlistableError(StoreError):
    """This storage hands out files by name only."""


class Stat(Struct, frozen=True):
    size: int
    # Seconds since 1970, by the storage's own clock.
    modified: float


class OpenFile(Protocol):
    """Safe from many threads. Unless it is remote, it stays readable while it is held, even if it is deleted."""

    size: int
    remote: bool
    # The SHA-256, in hex, that the server kept from a checked upload; else empty.
    checksum: str

    def read(self, offset: int, size: int) -> bytes: ...


class Storage(Protocol):
    """Files under `/`-separated names. A file that is absent is None; any other trouble is a StoreError."""

    # For messages, without any secret.
    location: str
    # What opens it again, from any folder.
    address: str
    # Each call is a request.
    remote: bool

    def read(self, name: str) -> bytes | None:
        """A whole file of up to MAX_DOCUMENT_BYTES."""

    def open(self, name: str) -> OpenFile | None: ...

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Readers see the old file or the new one, never a part. A durable one also outlives a power cut."""

    def update(self, name: str, change: Change) -> None:
        """Write `change(old)`, losing no other update. `change` may be called again, with a newer file."""

    def scan(self, folder: str) -> dict[str, Stat]:
        """All files below `folder`, by their names relative to it, in order."""

    def delete(self, name: str) -> None: ...


def too_large(what: str, limit: int) -> StoreError:
    return StoreError(f"{what} is over {limit // 2**20:,} MiB, which no such file of a store is. Check its source.")
