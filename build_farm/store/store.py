"""Opening a store, and looking up a release in it by ref or digest."""

from build_farm.model.errors import ReleaseNotFoundError, did_you_mean, listing
from build_farm.model.release import parse_ref
from build_farm.store.backends.registry import Location as Location
from build_farm.store.backends.registry import open_remote
from build_farm.store.backends.remote import Part, Remote
from build_farm.store.documents import damaged
from build_farm.store.refs.document import read_ref
from build_farm.store.releases import StoredRelease
from build_farm.store.trust import Keys, trusted_keys, verify_signature


class Store:
    """Opens the releases of a back end. With `trusted` keys, it opens only those that one of them has signed."""

    def __init__(self, backend: Remote, trusted: frozenset[str] = frozenset()) -> None:
        self.backend = backend
        self.trusted = trusted

    def release(self, text: str) -> StoredRelease:
        ref = parse_ref(text)
        if isinstance(ref, str):
            digest, name = ref, None
        elif pointer := read_ref(self.backend, ref):
            digest, name = pointer.release, ref.name
        else:
            raise not_found(self.backend, text)
        if (root := self.backend.get_release(digest, Part.ROOT)) is None:
            if name is None:
                raise not_found(self.backend, text)
            raise damaged(f"the ref {text}", f"it names the release {digest}, which is missing")
        signature = verify_signature(self.backend, digest, name, self.trusted) if self.trusted else None
        release = StoredRelease(self.backend, digest, root, signature.key if signature else None)
        if (signature.name if signature else name) not in (None, release.root.name):
            raise damaged(f"the ref {text}", f"it names a release of `{release.root.name}`")
        return release


def open_store(location: Location, trust: Keys = None) -> Store:
    """Open the store at `location`, else at $BUILD_FARM_STORE, else at ./artifacts, enforcing the trusted keys."""
    trusted = trusted_keys(trust)
    return Store(open_existing(location), trusted)


def open_existing(location: Location) -> Remote:
    return open_remote(location).require_existing()


def not_found(store: Remote, text: str) -> ReleaseNotFoundError:
    known, remedy = "", "build it, or name another store."
    if store.listable:
        refs = list(map(str, store.list_refs()))
        known, remedy = f" (its refs: {listing(refs)})", did_you_mean(text, refs, remedy)
    return ReleaseNotFoundError(f"the store {store.location} has no release `{text}`{known}; {remedy}")
