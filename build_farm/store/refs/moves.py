"""Moving, listing and removing refs."""

from collections.abc import Iterator
from contextlib import contextmanager

from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError
from build_farm.model.release import FORMAT, Ref, Tag, parse_ref
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.remote import Remote
from build_farm.store.refs.document import RefDocument, read_ref, update_ref
from build_farm.store.releases import claim_release
from build_farm.store.store import Location, Store, not_found, open_existing, open_store

_MAX_HISTORY = 100


def move_ref(store: Remote, ref: Ref, digest: str) -> Tag:
    """Point a ref at a release, and add the previous one to its history. The caller must have claimed the release."""

    def move(old: RefDocument | None) -> RefDocument:
        earlier = (old.release, *old.history) if old else ()
        return RefDocument(FORMAT, digest, tuple(item for item in earlier if item != digest)[:_MAX_HISTORY])

    return _tag(ref, update_ref(store, ref, move))


def read_refs(store: Remote, name: str | None = None) -> list[Tag]:
    refs = [ref for ref in store.list_refs() if name in (None, ref.name)]
    if name and not refs:
        raise not_found(store, name)
    documents = for_each(store, lambda ref: read_ref(store, ref), refs)
    return [_tag(ref, document) for ref, document in zip(refs, documents, strict=True) if document]


def tags(name: str | None = None, *, store: Location = None) -> list[Tag]:
    """List every ref, or those of one NAME."""
    return read_refs(open_existing(store), name)


def tag(ref: str, as_: str, *, store: Location = None) -> Tag:
    """Point `as_`, which is NAME or NAME:TAG, at the release that `ref` names."""
    opened = open_store(store)
    backend, moved, digest = opened.backend.require_writable(), _movable(as_), opened.release(ref).digest
    with _claimed(opened, digest, moved):
        return move_ref(backend, moved, digest)


def untag(ref: str, *, store: Location = None) -> None:
    """Remove a ref, so that `gc` may remove its releases."""
    if not (backend := open_existing(store).require_writable()).delete_ref(_movable(ref)):
        raise not_found(backend, ref)


def rollback(ref: str, *, store: Location = None) -> Tag:
    """Point a ref at the release that it named before. Each call goes one step further back."""
    opened = open_store(store)
    backend, moved = opened.backend.require_writable(), _movable(ref)
    if (current := read_ref(backend, moved)) is None:
        raise not_found(backend, ref)
    if not current.history:
        raise UsageError(f"{ref} has named no other release in this store. Point it at one with `build-farm tag`.")
    earlier = RefDocument(FORMAT, current.history[0], current.history[1:])

    def step_back(old: RefDocument | None) -> RefDocument:
        # It is already `earlier` if our write succeeded but its response was lost.
        if old not in (current, earlier):
            raise StoreError(f"{ref} was moved meanwhile, so it was not rolled back. See `build-farm tags`.")
        return earlier

    try:
        with _claimed(opened, earlier.release, moved):
            return _tag(moved, update_ref(backend, moved, step_back))
    except ReleaseNotFoundError:
        raise ReleaseNotFoundError(
            f"{ref} named {earlier.release} before, which is no longer in this store. Fetch or build it again, and "
            "give `gc` a larger --keep."
        ) from None


def _tag(ref: Ref, document: RefDocument) -> Tag:
    return Tag(str(ref), document.release, document.history)


def _movable(text: str) -> Ref:
    if isinstance(ref := parse_ref(text), str):
        raise UsageError(f"{text} is a digest, which never moves. Write NAME or NAME:TAG.")
    return ref


@contextmanager
def _claimed(store: Store, digest: str, ref: Ref) -> Iterator[None]:
    """Protect a release from `gc`, and check that `ref` may name it."""
    with store.backend.claim() as claim:
        claim_release(store.backend, claim, digest, {})
        release = store.release(digest)  # Read only now that `gc` cannot remove it.
        if (name := release.root.name) != ref.name:
            raise UsageError(f"{digest} is a release of `{name}`, so its tags are {name}:TAG.")
        claim_release(store.backend, claim, digest, release.layout)
        yield
