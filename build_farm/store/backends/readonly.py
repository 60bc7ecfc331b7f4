"""The writing half of the storage contract, for storage that has none."""

from typing import NoReturn

from build_farm.model.errors import UsageError
from build_farm.store.backends.base import Change


class ReadOnly:
    location: str

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        self.refuse()

    def update(self, name: str, change: Change) -> None:
        self.refuse()

    def delete(self, name: str) -> None:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise UsageError(f"{self.location} can only be read. Name a folder or s3://BUCKET/PREFIX.")
