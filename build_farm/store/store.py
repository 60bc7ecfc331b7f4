"""A store: its format marker, its refs, and the releases that they name."""

import os

from msgspec import Struct

from build_farm.model.encoding import canonical, is_digest
from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError, did_you_mean, listing
from build_farm.model.release import FORMAT, Ref, is_name, parse_ref
from build_farm.store.directory import Directory
from build_farm.store.documents import Versioned, damaged, decode
from build_farm.store.releases import StoredRelease, root_name
from build_farm.store.storage import Storage

Location = str | os.PathLike[str] | None

_MARKER = "store.json"
_UNTAGGED = "_"  # No tag starts with an underscore.


class _RefFile(Struct, frozen=True):
    format: int
    release: str


def _ref_name(ref: Ref) -> str:
    return f"refs/{ref.name}/{ref.tag or _UNTAGGED}"


class Store:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def refs(self) -> list[Ref]:
        pairs = (name.partition("/")[::2] for name in self.storage.list("refs"))
        return [
            Ref(name, None if tag == _UNTAGGED else tag)
            for name, tag in pairs
            if is_name(name) and (tag == _UNTAGGED or is_name(tag))
        ]

    def releases(self) -> list[str]:
        names = (f"sha256:{name.removesuffix('.json')}" for name in self.storage.list("releases"))
        return list(filter(is_digest, names))

    def move(self, ref: Ref, digest: str) -> None:
        self.storage.write(_ref_name(ref), canonical(_RefFile(FORMAT, digest)).encode())

    def release(self, text: str) -> StoredRelease:
        ref = parse_ref(text)
        digest = ref if isinstance(ref, str) else self._resolve(ref)
        root = self.storage.read(root_name(digest))
        if root is None:
            if isinstance(ref, str):
                raise self._not_found(text)
            raise damaged(_ref_name(ref), f"it names the release {digest}, which is missing")
        release = StoredRelease(self.storage, digest, root)
        if isinstance(ref, Ref) and release.root.name != ref.name:
            raise damaged(_ref_name(ref), f"it names a release of `{release.root.name}`")
        return release

    def _resolve(self, ref: Ref) -> str:
        data = self.storage.read(_ref_name(ref))
        if data is None:
            raise self._not_found(str(ref))
        digest = decode(data, _RefFile, _ref_name(ref)).release
        if not is_digest(digest):
            raise damaged(_ref_name(ref), "it holds no digest")
        return digest

    def _not_found(self, text: str) -> ReleaseNotFoundError:
        refs = list(map(str, self.refs()))
        remedy = did_you_mean(text, refs, "build it, or name another store.")
        return ReleaseNotFoundError(
            f"the store {self.storage.location} has no release `{text}` (its refs: {listing(refs)}); {remedy}"
        )


def store_path(location: Location) -> str:
    path = os.fspath(location or os.environ.get("BUILD_FARM_STORE") or "artifacts")
    if "://" in path:
        raise UsageError(f"{path} is not a directory, the only kind of store that this version can use.")
    return os.path.expanduser(path)


def open_store(location: Location, *, create: bool = False) -> Store:
    """The store at `location`, else at $BUILD_FARM_STORE, else at ./artifacts."""
    path = store_path(location)
    storage = Directory(path)
    if (marker := storage.read(_MARKER)) is not None:
        decode(marker, Versioned, f"the store {path} ({_MARKER})")
    elif create:
        storage.write(_MARKER, canonical(Versioned(FORMAT)).encode())
    # A first build that was killed before its first write leaves an empty store, which is valid.
    elif not os.path.isdir(path) or set(os.listdir(path)) - {"tmp", "README.md"}:
        raise StoreError(
            f"there is no store at {path}: it has no {_MARKER}. Build into it first, or name another with "
            "--store or $BUILD_FARM_STORE."
        )
    return Store(storage)
