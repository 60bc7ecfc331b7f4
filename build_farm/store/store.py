"""A store: its format marker, its refs, and the releases that they name."""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from build_farm.model.encoding import digest_of, is_digest
from build_farm.model.errors import ReleaseNotFoundError, StoreError, did_you_mean, listing
from build_farm.model.release import FORMAT, Ref, is_name, parse_ref
from build_farm.store.backends.base import Storage, UnlistableError
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.readonly import ReadOnly
from build_farm.store.backends.registry import Location as Location
from build_farm.store.backends.registry import open_storage
from build_farm.store.documents import Versioned, damaged, decode, decode_if_sound, encode
from build_farm.store.releases import StoredRelease, root_name
from build_farm.store.trust import Keys, trusted_keys, verify_signature

_MARKER = "store.json"
_UNTAGGED = "_"  # No tag starts with an underscore.
_HISTORY = 100


class Pointer(Struct, frozen=True, omit_defaults=True):
    """A ref's file."""

    format: int
    release: str
    # The releases that it named before, the latest first.
    history: tuple[str, ...] = ()


def _ref_name(ref: Ref) -> str:
    return f"refs/{ref.name}/{ref.tag or _UNTAGGED}"


class Store:
    def __init__(self, storage: Storage, trusted: frozenset[str] = frozenset()) -> None:
        """With `trusted` keys, it opens only releases that one of them has signed."""
        self.storage = storage
        self.trusted = trusted

    def refs(self) -> list[Ref]:
        pairs = (name.partition("/")[::2] for name in self.storage.scan("refs"))
        return [
            Ref(name, None if tag == _UNTAGGED else tag)
            for name, tag in pairs
            if is_name(name) and (tag == _UNTAGGED or is_name(tag))
        ]

    def releases(self) -> list[str]:
        names = (f"sha256:{name.removesuffix('.json')}" for name in self.storage.scan("releases"))
        return list(filter(is_digest, names))

    def pointer(self, ref: Ref) -> Pointer | None:
        data = self.storage.read(_ref_name(ref))
        pointer = None if data is None else decode(data, Pointer, _ref_name(ref))
        if pointer and not _is_sound(pointer):
            raise damaged(_ref_name(ref), "it holds no digest")
        return pointer

    def move(self, ref: Ref, digest: str) -> Pointer:
        """Only under a claim on the release, which `publishing.secure` takes."""

        def moved(old: Pointer | None) -> Pointer:
            earlier = (old.release, *old.history) if old else ()
            return Pointer(FORMAT, digest, tuple(item for item in earlier if item != digest)[:_HISTORY])

        return self.change(ref, moved)

    def change(self, ref: Ref, change: Callable[[Pointer | None], Pointer]) -> Pointer:
        """A damaged ref counts as absent, so moving it repairs it."""
        tries: list[Pointer] = []

        def changed(data: bytes | None) -> bytes:
            old = decode_if_sound(data, Pointer, _ref_name(ref))
            tries.append(change(old if old and _is_sound(old) else None))
            return encode(tries[-1])

        self.storage.update(_ref_name(ref), changed)
        return tries[-1]

    def remove(self, ref: Ref) -> None:
        if self.storage.read(_ref_name(ref)) is None:
            raise self.not_found(str(ref))
        self.storage.delete(_ref_name(ref))

    def release(self, text: str) -> StoredRelease:
        ref = parse_ref(text)
        if isinstance(ref, str):
            digest, name = ref, None
        elif pointer := self.pointer(ref):
            digest, name = pointer.release, ref.name
        else:
            raise self.not_found(text)
        root = self.storage.read(root_name(digest))
        if root is None:
            if isinstance(ref, str):
                raise self.not_found(text)
            raise damaged(_ref_name(ref), f"it names the release {digest}, which is missing")
        signature = verify_signature(self.storage, digest, name, self.trusted) if self.trusted else None
        if signature and digest_of(root) != digest:
            raise damaged(root_name(digest), f"its bytes do not match {digest}")
        release = StoredRelease(self.storage, digest, root, signature.key if signature else None)
        name = signature.name if signature else name
        if name not in (None, release.root.name):
            raise damaged(
                _ref_name(ref) if isinstance(ref, Ref) else ref, f"it names a release of `{release.root.name}`"
            )
        return release

    def not_found(self, text: str) -> ReleaseNotFoundError:
        known, remedy = "", "build it, or name another store."
        with suppress(UnlistableError):
            refs = list(map(str, self.refs()))
            known, remedy = f" (its refs: {listing(refs)})", did_you_mean(text, refs, remedy)
        return ReleaseNotFoundError(f"the store {self.storage.location} has no release `{text}`{known}; {remedy}")


def _is_sound(pointer: Pointer) -> bool:
    return all(map(is_digest, (pointer.release, *pointer.history)))


def open_store(location: Location, trust: Keys = None) -> Store:
    """The store at `location`, else at $BUILD_FARM_STORE, else at ./artifacts, with the trusted keys enforced."""
    trusted = trusted_keys(trust)
    return Store(existing_storage(location), trusted)


def existing_storage(location: Location) -> Storage:
    storage = open_storage(location)
    if not is_store(storage) and not _is_empty(storage):
        raise StoreError(
            f"there is no store at {storage.location}: it has no {_MARKER}. Check the path, or build, push or fetch "
            "into it first."
        )
    return storage


def writable(storage: Storage) -> Storage:
    if isinstance(storage, ReadOnly):
        storage.refuse()
    return storage


def make_store(storage: Storage) -> Storage:
    """For a writer: the store is made if it is absent."""
    if decode_if_sound(writable(storage).read(_MARKER), Versioned, _marker_of(storage)) is None:
        storage.write(_MARKER, encode(Versioned(FORMAT)))
    return storage


def is_store(storage: Storage) -> bool:
    if (marker := storage.read(_MARKER)) is not None:
        decode(marker, Versioned, _marker_of(storage))
    return marker is not None


def _marker_of(storage: Storage) -> str:
    return f"the store {storage.location} ({_MARKER})"


def _is_empty(storage: Storage) -> bool:
    """A first build that was killed before its first write leaves an empty store, which is valid."""
    path = storage.address
    return isinstance(storage, Directory) and os.path.isdir(path) and set(os.listdir(path)) <= {"tmp", "README.md"}
