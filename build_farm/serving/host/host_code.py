"""Finding the files of host code in releases, and restoring them for the library that reads them."""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from build_farm._atomic import write_atomically
from build_farm.model.abi import HostFile, HostFiles
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import DamagedStoreError, LaunchError
from build_farm.runtime.catalog import Catalog, launch_of
from build_farm.serving.policy import Policy
from build_farm.serving.session import SESSION

# The folders that this process uses. Each has a shared lock for as long as the process lives.
_HELD: set[Path] = set()


class HostCode(Struct, frozen=True):
    """The files of one entry, for one target."""

    catalog: Catalog
    entry: str
    target: str
    launch: HostFiles
    # Why they may not be restored. Empty if they may.
    refusal: str

    @property
    def files(self) -> tuple[HostFile, ...]:
        return self.launch.files

    @property
    def requires(self) -> dict[str, str]:
        return self.launch.requires


def find(
    folder: str | None, target: str | None, catalogs: Sequence[Catalog] | None = None, policy: Policy | None = None
) -> list[HostCode]:
    """List the host code of the active releases, the latest first. None stands for any folder, or any target."""
    codes = []
    for catalog in reversed(SESSION.catalogs if catalogs is None else catalogs):
        for ref in (ref for ref in catalog.held() if ref.host_code == "files" and target in (None, ref.target)):
            for variant in catalog.shard(ref).variants:
                launch, entry = launch_of(variant, HostFiles), variant.origins[0].entry
                if folder in (None, launch.folder):
                    refusal = _refusal(catalog, entry, policy or SESSION.policy)
                    codes.append(HostCode(catalog, entry, ref.target, launch, refusal))
    return codes


def _refusal(catalog: Catalog, entry: str, policy: Policy) -> str:
    if catalog.signed_by or policy.allow_host_code:
        return ""
    return (
        f"the host code of `{entry}` in {catalog} is refused, because no trusted key has signed the release. "
        "Sign it and name the key in $BUILD_FARM_TRUSTED_KEYS or with `run --trust`, or pass --allow-host-code."
    )


def restore(codes: Iterable[HostCode]) -> Path:
    """Return a writable folder that holds the files of all those that are not refused, and warn of the others.

    The folder is named by its contents, so the processes of a server share it. Each verifies it.
    """
    wanted: dict[str, tuple[HostFile, HostCode]] = {}
    for code in codes:
        if code.refusal:
            SESSION.warn_once(code.refusal)
        for file in () if code.refusal else code.files:
            if {"", ".", ".."} & set(file.path.split("/")) or "\0" in file.path:
                raise DamagedStoreError(f"{code.catalog} names the invalid file {file.path!r}. Build it again.")
            wanted.setdefault(file.path, (file, code))
    name = hex_of(fingerprint(sorted((path, file.digest) for path, (file, _) in wanted.items())))[:32]
    try:
        _hold(folder := _private_folder() / name, wanted)
        for path, (file, code) in wanted.items():
            if not _is_intact(folder / path, file):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / path, code.catalog.blob(file.digest, code.target), mode=0o700)
    except OSError as error:
        raise LaunchError(
            f"cannot restore host code: {error}. Set TMPDIR to a folder that this user can write."
        ) from None
    return folder


def _private_folder() -> Path:
    """Return a folder that only this user can write, so that no file changes between its check and its use."""
    folder = Path(tempfile.gettempdir(), f"build-farm-host-code-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not a folder that only this user can write")
    return folder


def _hold(folder: Path, kept: Collection[str]) -> None:
    """Lock a folder for the life of this process. Its first user removes what earlier programs left in it."""
    folder.mkdir(exist_ok=True)
    if folder in _HELD:
        return
    lock = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _remove_others(folder, {folder / path for path in kept}, {folder / up for p in kept for up in Path(p).parents})
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.set_inheritable(lock, True)  # `run` replaces itself with the program.
    _HELD.add(folder)


def _remove_others(folder: Path, files: set[Path], folders: set[Path]) -> None:
    for path in list(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            if path.is_symlink() or path not in files:
                path.unlink()
        elif path in folders:
            _remove_others(path, files, folders)
        else:
            shutil.rmtree(path)


def _is_intact(path: Path, file: HostFile) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() == hex_of(file.digest)
    return False
