"""Moving, listing and removing refs."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError
from build_farm.model.release import FORMAT, Ref, Tag, parse_ref
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.remote import Remote
from build_farm.store.refs.document import RefDocument, decode_ref_if_valid, read_ref, update_ref
from build_farm.store.refs.signatures import add_signature, check_order, next_move
from build_farm.store.releases import StoredRelease, claim_release
from build_farm.store.store import Location, Store, not_found, open_existing, open_store
from build_farm.store.trust import Path, signing_key

_MAX_HISTORY = 100


def move_ref(store: Remote, ref: Ref, digest: str, key: str | None = None) -> Tag:
    """Point a ref at a release, and sign the move if there is a key. The caller must have claimed the release."""
    return _tag(ref, update_ref(store, ref, lambda old: _signed(ref, _moved(old, digest), key)))


def copy_ref(release: StoredRelease, to: Remote, ref: Ref) -> Tag:
    """Point a ref where it points in the store of `release`, and keep the signed move that put it there."""
    return _tag(ref, update_ref(to, ref, lambda old: _followed(release, to, ref, old)))


def check_copy(release: StoredRelease, to: Remote, ref: Ref) -> None:
    """Raise now if `copy_ref` would refuse, so that nothing is copied in vain."""
    if release.move or release.signed_by:
        _followed(release, to, ref, decode_ref_if_valid(ref, to.get_ref(ref)))


def sign_ref(store: Remote, ref: Ref, digest: str, key: str) -> None:
    """Add a signature to the move that pointed a ref at `digest`."""

    def sign(old: RefDocument | None) -> RefDocument:
        if old is None or old.release != digest:
            raise StoreError(f"{ref} was moved meanwhile, so only {digest} was signed. See `build-farm tags`.")
        if old.current_move:
            return replace(old, signed=add_signature(ref, old.current_move, key))
        return _signed(ref, old, key)

    update_ref(store, ref, sign)


def read_refs(store: Remote, name: str | None = None) -> list[Tag]:
    refs = [ref for ref in store.list_refs() if name in (None, ref.name)]
    if name and not refs:
        raise not_found(store, name)
    documents = for_each(store, lambda ref: read_ref(store, ref), refs)
    return [_tag(ref, document) for ref, document in zip(refs, documents, strict=True) if document]


def tags(name: str | None = None, *, store: Location = None) -> list[Tag]:
    """List every ref, or those of one NAME."""
    return read_refs(open_existing(store), name)


def tag(ref: str, as_: str, *, store: Location = None, key: Path | None = None) -> Tag:
    """Point `as_`, which is NAME or NAME:TAG, at the release that `ref` names. With a key, the move is signed."""
    opened, private = open_store(store), signing_key(key)
    backend, moved, digest = opened.backend.require_writable(), _movable(as_), opened.release(ref).digest
    with _claimed(opened, digest, moved):
        return move_ref(backend, moved, digest, private)


def untag(ref: str, *, store: Location = None) -> None:
    """Remove a ref, so that `gc` may remove its releases."""
    if not (backend := open_existing(store).require_writable()).delete_ref(_movable(ref)):
        raise not_found(backend, ref)


def rollback(ref: str, *, store: Location = None, key: Path | None = None) -> Tag:
    """Point a ref at the release that it named before. Each call goes one step further back.

    With a key, that is a new signed move, which other stores follow.
    """
    opened, private = open_store(store), signing_key(key)
    backend, moved = opened.backend.require_writable(), _movable(ref)
    if (current := read_ref(backend, moved)) is None:
        raise not_found(backend, ref)
    if not current.history:
        raise UsageError(f"{ref} has named no other release in this store. Point it at one with `build-farm tag`.")
    earlier = _signed(moved, replace(current, release=current.history[0], history=current.history[1:]), private)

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


def _moved(old: RefDocument | None, digest: str) -> RefDocument:
    if old is None:
        return RefDocument(FORMAT, digest)
    history = tuple(item for item in (old.release, *old.history) if item != digest)
    return replace(old, release=digest, history=history[:_MAX_HISTORY])


def _signed(ref: Ref, document: RefDocument, key: str | None) -> RefDocument:
    return replace(document, signed=next_move(ref, document.release, document.signed, key)) if key else document


def _followed(release: StoredRelease, to: Remote, ref: Ref, old: RefDocument | None) -> RefDocument:
    new, move = _moved(old, release.digest), release.move
    # Where no key is trusted, an unsigned move is as good as any.
    if new.signed and (move or release.signed_by):
        check_order(ref, release.digest, move, new.signed, release.location, to.location)
    if move is None or (new.signed and move.counter < new.signed.counter):
        return new
    return replace(new, signed=move)


def _tag(ref: Ref, document: RefDocument) -> Tag:
    move = document.current_move
    return Tag(str(ref), document.release, document.history, move.counter if move else None)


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
        release.retrying(lambda: claim_release(store.backend, claim, digest, release.layout))
        yield
