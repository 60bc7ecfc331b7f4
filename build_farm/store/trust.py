"""Signatures on releases, and the keys whose signatures count."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct

from build_farm.model.errors import UntrustedError, UsageError, listing
from build_farm.model.release import FORMAT
from build_farm.store.backends.base import Storage
from build_farm.store.documents import decode, decode_if_sound, encode
from build_farm.store.releases import signatures_name

VARIABLE = "BUILD_FARM_TRUSTED_KEYS"
Keys = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class Signature(Struct, frozen=True, order=True):
    # The public key and the signature, in hex.
    key: str
    name: str
    signature: str


class _Signatures(Struct, frozen=True):
    format: int
    signatures: tuple[Signature, ...]


def statement(name: str, digest: str) -> bytes:
    """What is signed. It has the name, so that a ref's release can be refused before it is parsed."""
    return f"build-farm release\n{name}\n{digest}\n".encode(errors="replace")


def short(key: str) -> str:
    return key[:16]


def key_sources(given: Keys, env: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """The keys that were given, else those of the variable. Paths are made absolute, for the sake of children."""
    if given is None and VARIABLE not in env:
        return ()
    named = (
        env[VARIABLE].split(os.pathsep) if given is None else [given] if isinstance(given, str | os.PathLike) else given
    )
    sources = [os.fspath(item) for item in named if os.fspath(item).strip()]
    if not sources:  # Most likely a secret that did not arrive, so do not trust everything.
        raise UsageError(
            f"{f'${VARIABLE}' if given is None else '--trust'} is empty. Name the trusted keys, or leave it out."
        )
    return tuple(os.path.abspath(source) if os.path.exists(source) else source for source in sources)


def trusted_keys(given: Keys) -> frozenset[str]:
    if not (sources := key_sources(given)):
        return frozenset()
    from build_farm.store.signing import read_public

    return read_public(sources)


def read_signatures(storage: Storage, digest: str) -> tuple[Signature, ...]:
    data = storage.read(signatures_name(digest))
    return () if data is None else decode(data, _Signatures, signatures_name(digest)).signatures


def add_signatures(storage: Storage, digest: str, new: Sequence[Signature]) -> None:
    """It also drops those that are damaged."""

    def change(data: bytes | None) -> bytes:
        old = decode_if_sound(data, _Signatures, signatures_name(digest))
        signatures = sound_signatures([*(old.signatures if old else ()), *new], digest)
        return encode(_Signatures(FORMAT, tuple(sorted(set(signatures)))))

    storage.update(signatures_name(digest), change)


def sound_signatures(signatures: Sequence[Signature], digest: str) -> list[Signature]:
    """Those that match the release, whoever made them. An install that cannot tell takes all to match."""
    from importlib.util import find_spec

    return [item for item in signatures if find_spec("cryptography") is None or _matches(item, digest)]


def _matches(signature: Signature, digest: str) -> bool:
    from build_farm.store.signing import is_signed

    return is_signed(signature.key, signature.signature, statement(signature.name, digest))


def verify_signature(storage: Storage, digest: str, name: str | None, trusted: frozenset[str]) -> Signature:
    """A trusted key's valid signature of this release, under `name` if one is asked for."""
    signatures = read_signatures(storage, digest)
    ours = [item for item in signatures if item.key in trusted]
    valid = [item for item in ours if _matches(item, digest)]
    if found := next((item for item in valid if name in (None, item.name)), None):
        return found
    if valid:
        why = f"it was signed as `{valid[0].name}`, not as `{name}`. Someone has pointed the ref at another release."
    elif ours:
        why = f"the signature of the key {short(ours[0].key)} does not match it. It was changed after it was signed."
    elif signatures:
        why = (
            f"it is signed only by {listing(short(item.key) for item in signatures)}, and the trusted keys are "
            f"{listing(map(short, sorted(trusted)))}. Sign it with one of those, or trust its key."
        )
    else:
        why = "it is not signed. Sign it with `build-farm sign`, or `push --key`."
    raise UntrustedError(f"the release {digest} in {storage.location} is refused: {why}")
