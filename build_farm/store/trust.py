"""Signatures on releases, and the keys that are trusted."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from msgspec import Struct

from build_farm.model.errors import UntrustedError, UsageError, listing
from build_farm.model.release import FORMAT
from build_farm.store.backends.base import Change
from build_farm.store.backends.remote import Part, Remote
from build_farm.store.documents import Versioned, decode, decode_if_valid, encode

VARIABLE = "BUILD_FARM_TRUSTED_KEYS"
KEY_VARIABLE = "BUILD_FARM_SIGNING_KEY"
Path = str | os.PathLike[str]
Keys = Path | Sequence[Path] | None


class Signature(Struct, frozen=True, order=True):
    # The public key and the signature, in hex.
    key: str
    name: str
    signature: str


class _Signatures(Versioned, frozen=True):
    signatures: tuple[Signature, ...]


def statement(name: str, digest: str) -> bytes:
    """Return the bytes to sign. They include the name, so that a misdirected ref is caught before any parsing."""
    return f"build-farm release\n{name}\n{digest}\n".encode(errors="replace")


def key_sources(given: Keys, env: Mapping[str, str] = os.environ) -> tuple[str, ...]:
    """Return the given keys, else those of the variable. Paths are made absolute, for child processes."""
    if given is None and VARIABLE not in env:
        return ()
    keys = env[VARIABLE].split(os.pathsep) if given is None else given
    named = [keys] if isinstance(keys, str | os.PathLike) else keys
    sources = [os.fspath(item) for item in named if os.fspath(item).strip()]
    if not sources:  # Most likely a secret that did not arrive, so do not trust everything.
        what = f"${VARIABLE}" if given is None else "--trust"
        raise UsageError(f"{what} is empty. Name the trusted keys, or leave it out.")
    return tuple(os.path.abspath(source) if os.path.exists(source) else source for source in sources)


def trusted_keys(given: Keys) -> frozenset[str]:
    if not (sources := key_sources(given)):
        return frozenset()
    from build_farm.store.signing import read_public

    return read_public(sources)


def signing_key(given: Path | None) -> str | None:
    """Return the given private key, else that of the variable, if any."""
    source = os.environ.get(KEY_VARIABLE) if given is None else os.fspath(given)
    if source is not None and not source.strip():  # Most likely a secret that did not arrive.
        raise UsageError(f"{f'${KEY_VARIABLE}' if given is None else '--key'} is empty. Give the private key in it.")
    return source


def read_signatures(store: Remote, digest: str) -> tuple[Signature, ...]:
    data = store.get_release(digest, Part.SIGNATURES)
    return () if data is None else decode(data, _Signatures, Part.SIGNATURES.path(digest)).signatures


def adding_signatures(digest: str, new: Sequence[Signature]) -> Change:
    """Return a change that adds signatures to a release, and drops invalid ones."""

    def change(data: bytes | None) -> bytes:
        old = decode_if_valid(data, _Signatures, Part.SIGNATURES.path(digest))
        signatures = {*(old.signatures if old else ()), *new}
        return encode(_Signatures(FORMAT, tuple(sorted(item for item in signatures if not is_invalid(item, digest)))))

    return change


def is_invalid(signature: Signature, digest: str) -> bool:
    """Whether a signature, by any key, is known not to match the release. Checking needs `cryptography`."""
    return find_spec("cryptography") is not None and not _matches(signature, digest)


def _matches(signature: Signature, digest: str) -> bool:
    from build_farm.store.signing import is_signed

    return is_signed(signature.key, signature.signature, statement(signature.name, digest))


def verify_signature(store: Remote, digest: str, name: str | None, trusted: frozenset[str]) -> Signature:
    """Return a trusted key's valid signature of this release, under `name` if given, or raise UntrustedError."""
    signatures = read_signatures(store, digest)
    by_trusted = [item for item in signatures if item.key in trusted]
    valid = [item for item in by_trusted if _matches(item, digest)]
    if signature := next((item for item in valid if name in (None, item.name)), None):
        return signature
    if valid:
        why = f"it was signed as `{valid[0].name}`, not as `{name}`. Someone has pointed the ref at another release."
    elif by_trusted:
        why = f"the signature of the key {by_trusted[0].key[:16]} does not match it. It changed after it was signed."
    elif signatures:
        why = (
            f"it is signed only by {listing(item.key[:16] for item in signatures)}, and the trusted keys are "
            f"{listing(key[:16] for key in sorted(trusted))}. Sign it with one of those, or trust its key."
        )
    else:
        why = "it is not signed. Sign it with `build-farm sign`, or `push --key`."
    raise UntrustedError(f"the release {digest} in {store.location} is refused: {why}")
