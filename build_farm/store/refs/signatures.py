"""Signed moves of a ref: making one, checking one, and refusing to go back to an earlier one."""

import os
import time

from msgspec.structs import replace

from build_farm.model.errors import UntrustedError, UsageError
from build_farm.model.release import Ref
from build_farm.store.refs.document import Move, RefDocument

REQUIRE_VARIABLE = "BUILD_FARM_REQUIRE_SIGNED_TAGS"


def is_required_by_environment() -> bool:
    text = os.environ.get(REQUIRE_VARIABLE, "").strip().lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise UsageError(f"invalid {REQUIRE_VARIABLE} {text!r}: set it to 1 or 0.")
    return text in ("1", "true", "yes", "on")


def next_move(ref: Ref, digest: str, last: Move | None, key: str) -> Move:
    """Sign a move that is later than `last`.

    The counter is at least the time in milliseconds, so it also rises across remotes, and after a ref was removed.
    """
    counter = max(last.counter + 1 if last else 1, time.time_ns() // 10**6)
    return add_signature(ref, Move(digest, counter, {}), key)


def add_signature(ref: Ref, move: Move, key: str) -> Move:
    from build_farm.store.signing import sign_message

    public, signature = sign_message(key, _statement(ref, move))
    return replace(move, signatures=move.signatures | {public: signature})


def verified_move(ref: Ref, document: RefDocument, trusted: frozenset[str], location: str) -> Move | None:
    """Return the signed move that put a ref where it is. With `trusted` keys, a move by other keys counts as none."""
    if (move := document.current_move) is None or not trusted:
        return move
    from build_farm.store.signing import is_signed

    if not (keys := sorted(trusted.intersection(move.signatures))):
        return None
    if not any(is_signed(key, move.signatures[key], _statement(ref, move)) for key in keys):
        raise UntrustedError(
            f"the tag {ref} in {location} is refused: the signature of the key {keys[0][:16]} does not match it. It "
            f"was edited, or copied from another tag. {_remedy(ref, move.release)}"
        )
    return move


def unsigned_error(ref: Ref, digest: str, location: str) -> UntrustedError:
    return UntrustedError(
        f"the tag {ref} in {location} is refused: signed tags are required, and no trusted key has signed its last "
        f"move. {_remedy(ref, digest)}"
    )


def check_order(ref: Ref, digest: str, move: Move | None, seen: Move, source: str, destination: str) -> None:
    """Raise unless a store that has `seen` a signed move may follow `move`, or an unsigned one, to `digest`."""
    if digest == seen.release or (move and move.counter > seen.counter):
        return
    offered = f"the earlier move {move.counter}" if move else "a move that no trusted key has signed"
    raise UntrustedError(
        f"the tag {ref} in {source} is refused as a possible rollback: {destination} has seen the signed move "
        f"{seen.counter} to {seen.release}, and this is {offered}, to another release. {_remedy(ref, digest)} "
        f"To accept it in {destination} alone, first `untag` it there."
    )


def _remedy(ref: Ref, digest: str) -> str:
    return f"If it names the right release, sign the move in that store: `build-farm tag {digest} {ref} --key FILE`."


def _statement(ref: Ref, move: Move) -> bytes:
    return f"build-farm tag\n{ref}\n{move.release}\n{move.counter}\n".encode()
