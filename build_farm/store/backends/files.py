"""`Remote` on any `Storage`: which file holds each ref, release and pack."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Self

from build_farm.model.encoding import is_digest
from build_farm.model.errors import DamagedStoreError, NewerFormatError, StoreError
from build_farm.model.release import FORMAT, Ref, is_name
from build_farm.store.backends.base import Change, ForbiddenError, OpenFile, Storage
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.remote import UNTAGGED, Part, Remote, ref_path
from build_farm.store.claims import Claim
from build_farm.store.documents import Versioned, decode, decode_if_valid, encode
from build_farm.store.releases import parse_layout

_MARKER = "store.json"
_NEWEST_PACKS, _NEWEST_RELEASES = 16, 4


class FileRemote(Remote):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.location, self.address = storage.location, storage.address
        self.remote, self.writable = storage.remote, storage.writable
        self._marker = f"the store {storage.location} ({_MARKER})"

    @cached_property
    def listable(self) -> bool:  # type: ignore[override]
        return self.storage.listable

    def exists(self) -> bool:
        if (marker := self.storage.read(_MARKER)) is not None:
            decode(marker, Versioned, self._marker)
        return marker is not None or self.storage.is_blank()

    def require_existing(self) -> Self:
        if not self.exists():
            raise StoreError(
                f"there is no store at {self.location}: it has no {_MARKER}. Check the path, or build, push or fetch "
                "into it first."
            )
        return self

    def create(self) -> Self:
        if decode_if_valid(self.storage.require_writable().read(_MARKER), Versioned, self._marker) is None:
            self.storage.write(_MARKER, encode(Versioned(FORMAT)))
        return self

    def get_ref(self, ref: Ref) -> bytes | None:
        return self._read_optional(ref_path(ref))

    def set_ref(self, ref: Ref, change: Change) -> None:
        self.storage.update(ref_path(ref), change)

    def delete_ref(self, ref: Ref) -> bool:
        if existed := self.get_ref(ref) is not None:
            self.storage.delete(ref_path(ref))
        return existed

    def list_refs(self) -> list[Ref]:
        pairs = (path.partition("/")[::2] for path in self.storage.scan("refs"))
        refs = (Ref(name, None if tag == UNTAGGED else tag) for name, tag in pairs)
        return [ref for ref in refs if is_name(ref.name) and (ref.tag is None or is_name(ref.tag))]

    def list_releases(self) -> list[str]:
        return sorted(f"sha256:{name}" for name in self._newest(Part.ROOT, ".json"))

    def get_release(self, digest: str, part: Part) -> bytes | None:
        return (self.storage.read if part is Part.LAYOUT else self._read_optional)(part.path(digest))

    def put_release(self, digest: str, changes: Mapping[Part, Change]) -> None:
        for part, change in changes.items():
            self.storage.update(part.path(digest), change)

    def has_packs(self, names: Collection[str]) -> set[str]:
        if names and self.listable:  # One listing costs less than a request for each.
            return self.storage.scan("packs").keys() & names
        return set(filter(self.open_pack, names))

    def open_pack(self, name: str) -> OpenFile | None:
        return self.storage.open(f"packs/{name}")

    def put_pack(self, name: str, data: bytes) -> None:
        self.storage.write(f"packs/{name}", data)

    def known_packs(self) -> tuple[list[str], list[str]]:
        """List all packs, newest first. Over a network, only the newest and those of the newest releases are likely."""
        names = self._newest("packs") if self.listable else []
        if not self.remote or len(names) <= _NEWEST_PACKS:
            return names, []
        releases = [f"sha256:{name}" for name in self._newest(Part.LAYOUT, ".json")[:_NEWEST_RELEASES]]
        likely = set(names[:_NEWEST_PACKS]).union(*for_each(self, self._packs_of, releases))
        return [name for name in names if name in likely], [name for name in names if name not in likely]

    def claim(self) -> Claim:
        return Claim(self.storage)

    def _read_optional(self, name: str) -> bytes | None:
        """Read a file that may be absent, which a bucket reports as forbidden to a reader who may not list it."""
        try:
            return self.storage.read(name)
        except ForbiddenError:
            # If the credentials have expired meanwhile, the marker is forbidden too.
            if self.listable or self.storage.read(_MARKER) is None:
                raise
            return None

    def _newest(self, folder: str, suffix: str = "") -> list[str]:
        """List the hashes that name a folder's files, newest first."""
        files = {name.removesuffix(suffix): stat for name, stat in self.storage.scan(folder).items()}
        return sorted((name for name in files if is_digest(f"sha256:{name}")), key=lambda name: -files[name].modified)

    def _packs_of(self, digest: str) -> set[str]:
        with suppress(NewerFormatError, DamagedStoreError):
            return set[str]().union(*parse_layout(digest, self.get_release(digest, Part.LAYOUT)).values())
        return set()
