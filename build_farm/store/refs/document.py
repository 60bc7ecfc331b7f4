"""The document that a back end stores for a ref."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from build_farm.model.encoding import is_digest
from build_farm.model.errors import DamagedStoreError
from build_farm.model.release import Ref
from build_farm.store.backends.remote import Remote, ref_path
from build_farm.store.documents import Versioned, damaged, decode, encode


class Move(Struct, frozen=True):
    """A signed statement that a ref was pointed at a release. Of two moves, the later has the greater counter."""

    release: str
    counter: int
    # By public key. Both are in hex.
    signatures: dict[str, str]


class RefDocument(Versioned, frozen=True, omit_defaults=True):
    release: str
    # What it named before, the latest first.
    history: tuple[str, ...] = ()
    # The latest signed move that this store has seen. It outlasts unsigned moves, so that they reset no counter.
    signed: Move | None = None

    @property
    def current_move(self) -> Move | None:
        return self.signed if self.signed and self.signed.release == self.release else None


def decode_ref(ref: Ref, data: bytes) -> RefDocument:
    document = decode(data, RefDocument, ref_path(ref))
    if not all(map(is_digest, (document.release, *document.history, (document.signed or document).release))):
        raise damaged(ref_path(ref), "it holds an invalid digest")
    return document


def decode_ref_if_valid(ref: Ref, data: bytes | None) -> RefDocument | None:
    with suppress(DamagedStoreError):
        return None if data is None else decode_ref(ref, data)
    return None


def read_ref(store: Remote, ref: Ref) -> RefDocument | None:
    data = store.get_ref(ref)
    return None if data is None else decode_ref(ref, data)


def update_ref(store: Remote, ref: Ref, change: Callable[[RefDocument | None], RefDocument]) -> RefDocument:
    """Replace a ref with `change(old)`, and return that. A damaged ref counts as absent, so this repairs it."""

    def update(data: bytes | None) -> bytes:
        attempts.append(change(decode_ref_if_valid(ref, data)))
        return encode(attempts[-1])

    attempts: list[RefDocument] = []
    store.set_ref(ref, update)
    return attempts[-1]
