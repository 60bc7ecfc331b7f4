"""Transfers, signatures, tags and garbage collection."""

import os
from collections.abc import Sequence
from functools import partial

from build_farm.model.errors import LaunchError, UsageError
from build_farm.model.results import Signed, Transfer, TransferProgress, Wheels
from build_farm.model.targets import target_name
from build_farm.store import transfer
from build_farm.store.gc.collection import gc
from build_farm.store.refs.moves import rollback, tag, tags, untag
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Location, find_release
from build_farm.store.trust import Keys, Path

__all__ = ["bundle", "export_wheels", "fetch", "gc", "keygen", "push", "rollback", "sign", "tag", "tags", "untag"]


def keygen(name: Path) -> str:
    """Write a new key pair as NAME.key and NAME.pub, and return the public key in hex."""
    from build_farm.store import signing

    return signing.keygen(os.fspath(name))


def sign(ref: str, *, key: Path | None = None, store: Location = None) -> Signed:
    """Sign a release, and the ref that names it. `key` is a file or PEM text, by default $BUILD_FARM_SIGNING_KEY."""
    from build_farm.store import signing

    return signing.sign(ref, key, store)


def push(
    ref: str,
    to: Path,
    *,
    store: Location = None,
    targets: Sequence[str] = (),
    key: Path | None = None,
    progress: TransferProgress | None = None,
) -> Transfer:
    """Copy what the remote lacks of a release, and then move its ref there. A key signs the copy and the move."""
    return transfer.push(ref, to, store, partial(_targets, targets), key, progress)


def fetch(
    ref: str,
    source: Path,
    *,
    store: Location = None,
    targets: Sequence[str] = (),
    trust: Keys = None,
    require_signed_tags: bool = False,
    progress: TransferProgress | None = None,
) -> Transfer:
    """Copy what the store lacks of a release, and then move its ref. The target `local` means this machine's GPUs."""
    return transfer.fetch(ref, source, store, partial(_targets, targets), trust, progress, require_signed_tags)


def bundle(
    ref: str, to: Path, *, store: Location = None, targets: Sequence[str] = (), progress: TransferProgress | None = None
) -> Transfer:
    """Write a release, with its ref and signatures, as one file that `fetch` accepts."""
    return transfer.bundle(ref, to, store, partial(_targets, targets), progress)


def export_wheels(
    ref: str, to: Path, *, store: Location = None, targets: Sequence[str] = (), version: str | None = None
) -> Wheels:
    """Write a wheel for each target into the folder `to`. Once one is installed, its release opens by name."""
    from build_farm.store.wheels import export

    release = find_release(ref, store)
    return export.export_wheels(release, ref, transfer.check_targets(release, _targets(targets, release)), to, version)


def _targets(given: Sequence[str], release: StoredRelease) -> list[str]:
    """Normalize target names, and ask the GPU driver what `local` is."""
    names = [target_name(text) for text in ([given] if isinstance(given, str) else given)]
    if "local" not in names:
        return names
    from build_farm.runtime.drivers.libraries import find_driver

    try:
        driver = find_driver({target.backend for target in release.root.targets})
        gpus = [target_name(driver.architecture(device)) for device in range(driver.device_count())]
    except LaunchError as error:
        raise UsageError(f"--target local: {error} Or name the target, such as --target gfx942.") from None
    # A machine may also have a small GPU for its display.
    return [name for name in names if name != "local"] + ([name for name in gpus if name in release.layout] or gpus)
