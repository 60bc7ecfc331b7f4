"""`Remote`, the release-level contract through which releases are read, pushed, fetched and tagged."""

from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Protocol, Self

from build_farm.model.encoding import hex_of
from build_farm.model.release import Ref
from build_farm.store.backends.base import Backend, Change, OpenFile
from build_farm.store.claims import Claim

UNTAGGED = "_"  # No tag starts with an underscore.


def ref_path(ref: Ref) -> str:
    return f"refs/{ref.name}/{ref.tag or UNTAGGED}"


class Part(StrEnum):
    """The documents of a release. The digest covers the root alone."""

    ROOT = "releases"
    LAYOUT = "layouts"
    NOTES = "notes"
    SIGNATURES = "signatures"

    def path(self, digest: str) -> str:
        return f"{self}/{hex_of(digest)}.json"


class Remote(Backend, Protocol):
    """Refs, releases and packs. It only moves bytes: callers check digests and signatures.

    `FileRemote` implements it on any `Storage`. A back end with no files, such as a registry, implements it directly.
    """

    def require_existing(self) -> Self:
        """Raise a StoreError unless there is a store here, in a supported format."""

    def create(self) -> Self:
        """Prepare the store for writing, creating it if it is absent."""

    def get_ref(self, ref: Ref) -> bytes | None:
        """Read a ref: a small document, which `refs/document.py` defines. It comes back exactly as it was set."""

    def set_ref(self, ref: Ref, change: Change) -> None:
        """Replace a ref's document with `change(old)`. If `change` raises, the ref stays as it is."""

    def delete_ref(self, ref: Ref) -> bool:
        """Delete a ref, and return whether it existed."""

    def list_refs(self) -> list[Ref]:
        """List the refs in order. Like `list_releases`, it raises a StoreError unless the back end is `listable`."""

    def list_releases(self) -> list[str]: ...

    def get_release(self, digest: str, part: Part) -> bytes | None: ...

    def put_release(self, digest: str, changes: Mapping[Part, Change]) -> None:
        """Change these documents of a release, in the given order or all at once, and keep the others."""

    def has_packs(self, names: Collection[str]) -> set[str]:
        """Return those of these packs that exist. A pack's name is its SHA-256, in hex."""

    def open_pack(self, name: str) -> OpenFile | None: ...

    def put_pack(self, name: str, data: bytes) -> None: ...

    def known_packs(self) -> tuple[list[str], list[str]]:
        """Suggest packs to search for reusable blobs: the likely ones, and the others."""
        return [], []

    def related_packs(self, name: str, refs: Sequence[Ref]) -> set[str]:
        """Suggest packs to search before `refs` move to a release of `name`, where packs cannot be listed."""
        return set()

    def claim(self) -> Claim:
        """Make a claim, which protects what a writer relies on from `gc`."""
        return Claim(None)
