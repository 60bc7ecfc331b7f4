"""The canonical encoding, from which every digest is computed."""

import hashlib
import json
import re

import msgspec

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
# The standard library's JSON, because its spelling of numbers does not change between versions.
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def canonical(value: object) -> str:
    """Return JSON that is equal exactly for equal values of equal types: `1`, `True` and `1.0` all differ."""
    return _ENCODER.encode(msgspec.to_builtins(value))


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def fingerprint(*values: object) -> str:
    return digest_of(canonical(values).encode())


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def hex_of(digest: str) -> str:
    return digest.removeprefix("sha256:")
