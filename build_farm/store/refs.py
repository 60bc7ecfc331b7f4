"""Pointing refs at releases that a store already holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError
from build_farm.model.release import FORMAT, Ref
from build_farm.model.results import Tag
from build_farm.store.claims import Claim
from build_farm.store.parallel import for_each
from build_farm.store.publish import secure
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Pointer, Store


def tags(store: Store, name: str | None) -> list[Tag]:
    refs = [ref for ref in store.refs() if name in (None, ref.name)]
    if name and not refs:
        raise store.not_found(name)
    pointers = zip(refs, for_each(store.storage, store.pointer, refs), strict=True)
    return [Tag(str(ref), pointer.release, pointer.history) for ref, pointer in pointers if pointer]


def tag(store: Store, source: str, ref: Ref) -> Tag:
    with _secured(store, store.release(source).digest, ref) as release:
        moved = store.move(ref, release.digest)
    return Tag(str(ref), moved.release, moved.history)


def roll_back(store: Store, ref: Ref) -> Tag:
    if (current := store.pointer(ref)) is None:
        raise store.not_found(str(ref))
    if not current.history:
        raise UsageError(f"{ref} has named no other release in this store. Point it at one with `build-farm tag`.")
    earlier = Pointer(FORMAT, current.history[0], current.history[1:])

    def back(old: Pointer | None) -> Pointer:
        # It is `earlier` already where the answer to our own write was lost.
        if old not in (current, earlier):
            raise StoreError(f"{ref} was moved meanwhile, so it was not rolled back. See `build-farm tags`.")
        return earlier

    try:
        with _secured(store, earlier.release, ref):
            store.change(ref, back)
    except ReleaseNotFoundError:
        raise ReleaseNotFoundError(
            f"{ref} named {earlier.release} before, which is no longer in this store. Fetch or build it again, and "
            "give `gc` a larger --keep."
        ) from None
    return Tag(str(ref), earlier.release, earlier.history)


@contextmanager
def _secured(store: Store, digest: str, ref: Ref) -> Iterator[StoredRelease]:
    with Claim(store.storage) as claim:
        secure(store.storage, claim, digest, {})
        release = store.release(digest)  # Only now that `gc` can no longer take it.
        if release.root.name != ref.name:
            raise UsageError(
                f"{digest} is a release of `{release.root.name}`, so its tags are {release.root.name}:TAG."
            )
        secure(store.storage, claim, digest, release.layout)
        yield release
