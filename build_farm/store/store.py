"""Opening a store, and looking up a release in it by ref or digest."""

import os

from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError, did_you_mean, listing
from build_farm.model.release import Ref, parse_ref
from build_farm.store.backends.registry import Location as Location
from build_farm.store.backends.registry import open_remote
from build_farm.store.backends.remote import Part, Remote
from build_farm.store.documents import damaged
from build_farm.store.refs.document import Move, RefDocument, read_ref
from build_farm.store.refs.signatures import is_required_by_environment, unsigned_error, verified_move
from build_farm.store.releases import StoredRelease
from build_farm.store.trust import VARIABLE, Keys, trusted_keys, verify_signature


class Store:
    """Opens the releases of a back end. With `trusted` keys, it opens only those that one of them has signed."""

    def __init__(
        self, backend: Remote, trusted: frozenset[str] = frozenset(), require_signed_tags: bool = False
    ) -> None:
        self.backend = backend
        self.trusted = trusted
        self.require_signed_tags = require_signed_tags

    def release(self, text: str) -> StoredRelease:
        ref = parse_ref(text)
        if isinstance(ref, str):
            digest, name, pointer = ref, None, None
        elif pointer := read_ref(self.backend, ref):
            digest, name = pointer.release, ref.name
        else:
            raise not_found(self.backend, text)
        if (root := self.backend.get_release(digest, Part.ROOT)) is None:
            if name is None:
                raise not_found(self.backend, text)
            raise damaged(f"the ref {text}", f"it names the release {digest}, which is missing")
        signature = verify_signature(self.backend, digest, name, self.trusted) if self.trusted else None
        move = self._verify_move(ref, pointer) if isinstance(ref, Ref) and pointer else None
        release = StoredRelease(self.backend, digest, root, signature.key if signature else None, move)
        if (signature.name if signature else name) not in (None, release.root.name):
            raise damaged(f"the ref {text}", f"it names a release of `{release.root.name}`")
        return release

    def _verify_move(self, ref: Ref, document: RefDocument) -> Move | None:
        move = verified_move(ref, document, self.trusted, self.backend.location)
        if self.require_signed_tags and not move:
            raise unsigned_error(ref, document.release, self.backend.location)
        return move


def open_store(location: Location, trust: Keys = None, require_signed_tags: bool = False) -> Store:
    """Open the store at `location`, else at $BUILD_FARM_STORE, else at ./artifacts, enforcing the trusted keys."""
    trusted = trusted_keys(trust)
    is_required = is_required_by_environment() or require_signed_tags
    if is_required and not trusted:
        raise UsageError(f"signed tags are required, but no key is trusted. Name one with --trust, or in ${VARIABLE}.")
    return Store(open_existing(location), trusted, is_required)


def store_of(ref: str, location: Location, trust: Keys = None) -> Store:
    """Open the store in which to look for `ref`: `location`, else the default store, else the installed wheels."""
    if location:
        return open_store(location, trust)
    from build_farm.store.wheels.installed import installed_wheels

    named, wheels = parse_ref(ref), installed_wheels()
    if isinstance(named, Ref):
        address = wheels.get(named.name)
    else:
        address = next((item for item in wheels.values() if _holds(open_remote(item), named)), None)
    if address is None and not os.environ.get("BUILD_FARM_STORE") and not os.path.lexists("artifacts"):
        remedy = did_you_mean(ref, list(wheels), "name a store, build or fetch the release, or install its wheel.")
        raise StoreError(f"there is no store at artifacts, and no installed wheel holds `{ref}`; {remedy}")
    if address is None or _default_store_holds(named):
        return open_store(None, trust)
    store = open_store(address, trust)
    store.require_signed_tags = False  # The installer chose this release, and no remote did.
    return store


def find_release(ref: str, location: Location, trust: Keys = None) -> StoredRelease:
    return store_of(ref, location, trust).release(ref)


def _default_store_holds(ref: Ref | str) -> bool:
    # `artifacts` is a common name, so it need not be a store. One that the variable names must be.
    is_expected = os.environ.get("BUILD_FARM_STORE") or os.path.exists("artifacts/store.json")
    return bool(is_expected) and _holds(open_existing(None), ref)


def _holds(store: Remote, ref: Ref | str) -> bool:
    return (store.get_ref(ref) if isinstance(ref, Ref) else store.get_release(ref, Part.ROOT)) is not None


def open_existing(location: Location) -> Remote:
    return open_remote(location).require_existing()


def not_found(store: Remote, text: str) -> ReleaseNotFoundError:
    known, remedy = "", "build it, or name another store."
    if store.listable:
        refs = list(map(str, store.list_refs()))
        known, remedy = f" (its refs: {listing(refs)})", did_you_mean(text, refs, remedy)
    return ReleaseNotFoundError(f"the store {store.location} has no release `{text}`{known}; {remedy}")
