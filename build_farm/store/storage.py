"""The contract between a store and the place where its files lie."""

from typing import Protocol


class OpenFile(Protocol):
    """Stays readable while it is held, even if the file is deleted. Safe from many threads."""

    size: int

    def read(self, offset: int, size: int) -> bytes: ...


class Storage(Protocol):
    """Files under `/`-separated names. A file that is absent is None; any other trouble is a StoreError."""

    location: str

    def read(self, name: str) -> bytes | None: ...

    def open(self, name: str) -> OpenFile | None: ...

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Readers see the old file or the new one, never a part. A durable one also outlives a power cut."""

    def list(self, folder: str) -> list[str]:
        """The names of all files below `folder`, relative to it, in order."""

    def delete(self, name: str) -> None: ...
