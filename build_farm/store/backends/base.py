"""What every back end declares, and `Storage`, the contract for those that hold files."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Protocol, Self

from msgspec import Struct

from build_farm.model.errors import StoreError, UsageError

# Limits on what is read from a back end. Real packs are far smaller than theirs.
MAX_DOCUMENT_BYTES = 64 * 2**20
MAX_PACK_BYTES = 2**30

# Computes a document from its old content, if any. It is called again after a conflict with another writer.
Change = Callable[[bytes | None], bytes]


class ForbiddenError(StoreError):
    """The server denied a request. To a reader who may not list a bucket, that is also how a file is absent."""


class Stat(Struct, frozen=True):
    size: int
    # Seconds since 1970, by the storage's clock.
    modified: float


class OpenFile(Protocol):
    """A file that many threads may read. A local one stays readable after it is deleted."""

    size: int
    remote: bool
    # The SHA-256, in hex, that the server kept from a checked upload; else empty.
    checksum: str

    def read(self, offset: int, size: int) -> bytes: ...


class Backend(Protocol):
    """A place that holds a store, and its capabilities. What is absent is None; any failure is a StoreError."""

    # For messages. It has no credentials.
    location: str
    # Opens it again, from any working directory.
    address: str
    # Each call is a network request.
    remote: bool = False
    writable: bool = False
    listable: bool = False

    def require_writable(self) -> Self:
        if not self.writable:
            raise UsageError(f"{self.location} is read-only. Use a folder or s3://BUCKET/PREFIX.")
        return self


class Storage(Backend):
    """Files under `/`-separated names. A back end overrides the methods that its capabilities promise."""

    @abstractmethod
    def open(self, name: str) -> OpenFile | None: ...

    def read(self, name: str) -> bytes | None:
        """Read a whole file of up to MAX_DOCUMENT_BYTES."""
        if (file := self.open(name)) is None:
            return None
        check_size(file.size, MAX_DOCUMENT_BYTES, f"{self.location}/{name}")
        return file.read(0, file.size)

    def scan(self, folder: str) -> dict[str, Stat]:
        """List all files below `folder`, sorted by their names relative to it."""
        raise StoreError(f"{self.location} cannot be listed. Name a release, or use the store behind this URL.")

    def is_blank(self) -> bool:
        """Whether this is an empty folder, as left by a first build that was killed. That is a valid store."""
        return False

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Replace a file atomically. A durable write also survives a power cut."""
        self.require_writable()

    def update(self, name: str, change: Change) -> None:
        """Write `change(old)`, without losing a concurrent update."""
        self.require_writable()

    def delete(self, name: str) -> None:
        self.require_writable()


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise StoreError(f"{what} is over the limit of {limit // 2**20:,} MiB. Check where it came from.")
