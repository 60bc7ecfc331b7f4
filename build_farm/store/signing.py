"""Signing with Ed25519. Keys are PEM, as `openssl genpkey -algorithm ed25519` writes them."""

import os
import pathlib
import re
from collections.abc import Iterable

from build_farm.model.errors import UsageError
from build_farm.model.release import Ref, parse_ref
from build_farm.model.results import Signed
from build_farm.store.backends.remote import Part
from build_farm.store.refs.moves import sign_ref
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Location, Store, open_existing
from build_farm.store.trust import KEY_VARIABLE, Path, Signature, adding_signatures, signing_key, statement

try:
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
except ModuleNotFoundError:
    raise UsageError("signatures need `cryptography`, which is not installed. Install it.") from None

_PEM = serialization.Encoding.PEM


def sign(ref: str, key: Path | None, store: Location) -> Signed:
    if not (source := signing_key(key)):
        raise UsageError(f"name the private key with --key, or in ${KEY_VARIABLE}.")
    release = Store(open_existing(store).require_writable()).release(ref)
    signature = make_signature(release, source)
    release.store.put_release(release.digest, {Part.SIGNATURES: adding_signatures(release.digest, [signature])})
    if isinstance(named := parse_ref(ref), Ref):
        sign_ref(release.store, named, release.digest, source)
    return Signed(release.digest, signature.key)


def make_signature(release: StoredRelease, source: str) -> Signature:
    public, signature = sign_message(source, statement(release.root.name, release.digest))
    return Signature(public, release.root.name, signature)


def sign_message(source: str, message: bytes) -> tuple[str, str]:
    """Return the public key and the signature, in hex. `source` is the private key's file, or its PEM text."""
    what, text = _content(source)
    try:
        key = serialization.load_pem_private_key(text, None)
    except TypeError:
        raise UsageError(f"{what} has a passphrase. Decrypt it with `openssl pkey`.") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UsageError(f"{what} is not a private Ed25519 key. Name the .key file of `build-farm keygen`.")
    return key.public_key().public_bytes_raw().hex(), key.sign(message).hex()


def is_signed(public: str, signature: str, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public)).verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True


def read_public(sources: Iterable[str]) -> frozenset[str]:
    """Read public keys, as hex, from files, PEM texts, and folders of .pub and .pem files."""
    keys: set[str] = set()
    for source in sources:
        files = [source]
        if os.path.isdir(source):
            files = sorted(str(path) for path in pathlib.Path(source).glob("[!.]*") if path.suffix in (".pub", ".pem"))
            if not files:
                raise UsageError(f"the folder of trusted keys {source} has no .pub or .pem file. Add one.")
        for file in files:
            keys.update(_public(*_content(file)))
    return frozenset(keys)


def keygen(name: str) -> str:
    """Write NAME.key, which only its owner can read, and NAME.pub. Returns the public key in hex."""
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    files = ((f"{name}.key", private, 0o600), (f"{name}.pub", public, 0o644))
    if taken := next((path for path, _, _ in files if os.path.lexists(path)), None):
        raise UsageError(f"{taken} exists, and a key is never overwritten. Choose another name.")
    for path, content, mode in files:
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}. Name a folder that can be written.") from None
    return key.public_key().public_bytes_raw().hex()


def _public(what: str, text: bytes) -> list[str]:
    blocks = re.findall(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", text, re.DOTALL)
    try:
        keys = [serialization.load_pem_public_key(block) for block in blocks]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    ed25519 = [key.public_bytes_raw().hex() for key in keys if isinstance(key, Ed25519PublicKey)]
    if not ed25519 or len(ed25519) < len(keys):
        raise UsageError(f"{what} is not a public Ed25519 key. Name the .pub file of `build-farm keygen`.")
    return ed25519


def _content(source: str) -> tuple[str, bytes]:
    """Return a key's name for messages, and its text. A path that may be a mangled secret is never shown."""
    if "-----BEGIN" in source:
        return "the key given as text", source.replace("\\n", "\n").encode(errors="replace")
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return source, file.read(2**20)
    except OSError as error:
        shown = source if re.search(r"\.\w{1,4}$", source) or len(source) < 40 else "that was given"
        raise UsageError(f"cannot read the key file {shown}: {error.strerror}. Check its path.") from None
