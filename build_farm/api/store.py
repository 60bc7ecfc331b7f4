"""Transfers, signatures, tags and garbage collection."""

import os
import re
import tempfile
from collections.abc import Sequence

import msgspec

from build_farm.model.errors import LaunchError, UsageError
from build_farm.model.release import Ref, parse_ref
from build_farm.model.results import DEFAULT_AGE, DEFAULT_KEEP, Collected, Signed, Tag, Transfer, TransferProgress
from build_farm.model.targets import target_name
from build_farm.store import refs
from build_farm.store.backends.bundle import write_bundle
from build_farm.store.backends.directory import Directory, explained
from build_farm.store.backends.registry import Location, open_storage
from build_farm.store.gc import collect
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Store, existing_storage, make_store, open_store, writable
from build_farm.store.transfer import copy
from build_farm.store.trust import Keys, Signature, add_signatures, statement

Path = str | os.PathLike[str]

_KEY_VARIABLE = "BUILD_FARM_SIGNING_KEY"


def keygen(name: Path) -> str:
    """Write a new key pair as NAME.key and NAME.pub, and return the public key in hex."""
    from build_farm.store.signing import generate

    return generate(os.fspath(name))


def sign(ref: str, *, key: Path | None = None, store: Location = None) -> Signed:
    """`key` is a file or PEM text, by default that of $BUILD_FARM_SIGNING_KEY."""
    if not (source := _key(key)):
        raise UsageError(f"name the private key with --key, or in ${_KEY_VARIABLE}.")
    release = Store(writable(existing_storage(store))).release(ref)
    signature = _signature(release, source)
    add_signatures(release.storage, release.digest, [signature])
    return Signed(release.digest, signature.key)


def push(
    ref: str,
    to: Path,
    *,
    store: Location = None,
    targets: Sequence[str] = (),
    key: Path | None = None,
    progress: TransferProgress | None = None,
) -> Transfer:
    """Copy what the remote lacks of a release, and then move its ref there. With a key, the copy is signed."""
    remote = open_storage(_named(to, "--to"))
    release, signatures = _signed(ref, store, key)
    chosen = _targets(targets, release)
    sent = copy(
        release,
        make_store(remote),
        refs=_refs(ref),
        targets=chosen,
        outward=True,
        guarded=True,
        signatures=signatures,
        progress=progress,
    )
    return msgspec.structs.replace(sent, signed_by=signatures[0].key) if signatures else sent


def fetch(
    ref: str,
    source: Path,
    *,
    store: Location = None,
    targets: Sequence[str] = (),
    trust: Keys = None,
    progress: TransferProgress | None = None,
) -> Transfer:
    """Copy what the store lacks of a release, and then move its ref. The target `local` stands for this machine's."""
    local = open_storage(store)
    release = open_store(_named(source, "--from"), trust).release(ref)
    chosen = _targets(targets, release)
    return copy(release, make_store(local), refs=_refs(ref), targets=chosen, progress=progress)


def bundle(
    ref: str,
    to: Path,
    *,
    store: Location = None,
    targets: Sequence[str] = (),
    progress: TransferProgress | None = None,
) -> Transfer:
    """Write a release, with its ref and signatures, as one file that `fetch` takes."""
    release, path = open_store(store).release(ref), _named(to, "--to")
    if "://" in path or os.path.isdir(path):
        raise UsageError("--to names the file to write, such as serving.tar. To copy into a store, use `push`.")
    with explained("write", path):
        scratch = tempfile.TemporaryDirectory(prefix=".bundle-", dir=os.path.dirname(os.path.abspath(path)))
    with scratch as folder:
        inner, chosen = make_store(Directory(f"{folder}/store")), _targets(targets, release)
        done = copy(release, inner, refs=_refs(ref), targets=chosen, outward=True, progress=progress)
        write_bundle(inner.address, f"{folder}/partial", path)
    return msgspec.structs.replace(done, destination=path)


def _named(location: Path, flag: str) -> str:
    if not os.fspath(location):  # It would mean the default store.
        raise UsageError(f"{flag} is empty. Name a folder, a URL or a file.")
    return os.fspath(location)


def _refs(text: str) -> list[Ref]:
    ref = parse_ref(text)
    return [ref] if isinstance(ref, Ref) else []


def _key(given: Path | None) -> str | None:
    source = os.environ.get(_KEY_VARIABLE) if given is None else os.fspath(given)
    if source is not None and not source.strip():  # Most likely a secret that did not arrive.
        raise UsageError(f"{f'${_KEY_VARIABLE}' if given is None else '--key'} is empty. Give the private key in it.")
    return source


def _signed(ref: str, store: Location, key: Path | None) -> tuple[StoredRelease, list[Signature]]:
    if not (source := _key(key)):
        return open_store(store).release(ref), []
    release = Store(existing_storage(store)).release(ref)
    return release, [_signature(release, source)]


def _signature(release: StoredRelease, source: str) -> Signature:
    from build_farm.store.signing import Signer

    signer, name = Signer(source), release.root.name
    return Signature(signer.public, name, signer.sign(statement(name, release.digest)))


def _targets(given: Sequence[str], release: StoredRelease) -> list[str]:
    names = [target_name(text) for text in ([given] if isinstance(given, str) else given)]
    return [name for name in names if name != "local"] + (_local(release) if "local" in names else [])


def _local(release: StoredRelease) -> list[str]:
    from build_farm.runtime.drivers.libraries import find_driver

    try:
        driver = find_driver({target.backend for target in release.root.targets})
        found = [target_name(driver.architecture(device)) for device in range(driver.device_count())]
    except LaunchError as error:
        raise UsageError(f"--target local: {error} Or name the target, such as --target gfx942.") from None
    # A machine may also have a small GPU for its display.
    return [name for name in found if name in release.layout] or found


_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def tags(name: str | None = None, *, store: Location = None) -> list[Tag]:
    """Every ref, or those of one NAME."""
    return refs.tags(Store(existing_storage(store)), name)


def tag(ref: str, as_: str, *, store: Location = None) -> Tag:
    """Point `as_`, which is NAME or NAME:TAG, at the release that `ref` names."""
    return refs.tag(_for_writing(store), ref, _movable(as_))


def untag(ref: str, *, store: Location = None) -> None:
    """Remove a ref, so that `gc` may take its releases."""
    Store(writable(existing_storage(store))).remove(_movable(ref))


def rollback(ref: str, *, store: Location = None) -> Tag:
    """Point a ref at the release that it named before. Each call goes one step further back."""
    return refs.roll_back(_for_writing(store), _movable(ref))


def gc(
    *, store: Location = None, keep: int = DEFAULT_KEEP, older_than: str = DEFAULT_AGE, dry_run: bool = False
) -> Collected:
    """Remove all but what the refs name, `keep` earlier releases of each ref, and what is younger than `older_than`."""
    if keep < 0:
        raise UsageError(f"--keep cannot be {keep}: give a number from 0.")
    found = re.fullmatch(r"0|(\d{1,9}(?:\.\d+)?) ?([smhdw])", older_than.strip())
    if not found:
        raise UsageError(f"--older-than cannot be {older_than!r}: write 0, or a number with s, m, h, d or w, as in 7d.")
    age = float(found[1]) * _SECONDS[found[2]] if found[1] else 0
    return collect(Store(writable(existing_storage(store))), keep=keep, age=age, dry_run=dry_run)


def _for_writing(location: Location) -> Store:
    store = open_store(location)
    writable(store.storage)
    return store


def _movable(text: str) -> Ref:
    ref = parse_ref(text)
    if not isinstance(ref, Ref):
        raise UsageError(f"{text} is a digest, which never moves. Write NAME or NAME:TAG.")
    return ref
