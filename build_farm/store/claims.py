"""How writers and `gc` coordinate without a lock.

A writer first records the files that it relies on (a claim), and `gc` those that it will remove (a notice). Only then
does each read the other's records, so at least one sees the other. Either `gc` keeps the file, or the writer waits for
the removal to end and writes the file again.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import StoreError
from build_farm.model.release import FORMAT
from build_farm.store.backends.base import Storage
from build_farm.store.documents import Versioned, decode, decode_if_valid, encode

# Names every file in staged/ and tmp/.
WORK_IN_PROGRESS = "staged/"
# The records of a killed process expire after these times, or at once for a reader on the same machine.
CLAIM_SECONDS = 24 * 3600
NOTICE_SECONDS = 60
_RENEWAL_SECONDS = 10


class _Files(Versioned, frozen=True):
    files: tuple[str, ...]
    # The process that wrote it, and where that number is valid. Earlier versions wrote neither.
    pid: int = 0
    pid_space: str = ""


def _record(files: Iterable[str]) -> bytes:
    return encode(_Files(FORMAT, tuple(sorted(files)), os.getpid(), _pid_space()))


def _pid_space() -> str:
    """Identify this process's PID namespace on this boot of this machine. Empty if that is unknown."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        if os.readlink("/proc/self") == str(os.getpid()):  # Else /proc is that of another namespace.
            # Virtual machines that were restored from one snapshot share a boot id.
            return fingerprint(boot.read(), os.uname().nodename, os.readlink("/proc/self/ns/pid"))
    return ""


def _has_ended(record: _Files) -> bool:
    """Whether the process that wrote a record is known to have ended."""
    if not record.pid_space or record.pid_space != _pid_space():
        return False
    try:
        os.kill(record.pid, 0)
        with open(f"/proc/{record.pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2].startswith(b"Z")  # Many containers never reap a process.
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)


class Claim:
    """While it is open, `gc` keeps the files that it names and all new ones. With no storage, it does nothing."""

    def __init__(self, storage: Storage | None) -> None:
        self._storage = storage
        self._written: list[str] = []
        self._files: set[str] = set()

    def __enter__(self) -> Self:
        self.keep([WORK_IN_PROGRESS])
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(StoreError):  # It expires, and a writer may lack the right to delete.
            while self._storage and self._written:
                self._storage.delete(f"claims/{self._written.pop()}")

    def keep(self, files: Iterable[str]) -> None:
        """Claim files. Those that exist when this returns will stay."""
        if self._storage and (new := set(files) - self._files):
            self._written.append(name := f"keep-{os.urandom(12).hex()}")
            self._storage.write(f"claims/{name}", _record(new), durable=False)
            started = time.monotonic()
            while not new.isdisjoint(_being_removed(self._storage, name, time.monotonic() - started)):
                time.sleep(0.2)
            self._files |= new


def _being_removed(storage: Storage, claim: str, waited: float) -> Iterator[str]:
    records = storage.scan("claims")
    now = records[claim].modified + waited if claim in records else time.time()  # By the storage's clock.
    for name, stat in records.items():
        is_live = name.startswith("remove-") and now - stat.modified < NOTICE_SECONDS
        if is_live and (notice := decode_if_valid(storage.read(f"claims/{name}"), _Files, f"claims/{name}")):
            yield from () if _has_ended(notice) else notice.files


def read_claims(storage: Storage, now: float) -> tuple[set[str], float]:
    """Return the files that running writers rely on, with all live records, and when the first writer began."""
    files: set[str] = set()
    since = now
    for name, stat in storage.scan("claims").items():
        path = f"claims/{name}"
        if now - stat.modified >= CLAIM_SECONDS or (data := storage.read(path)) is None:
            continue
        is_claim = name.startswith("keep-") and bool(data)
        record = decode(data, _Files, path) if is_claim else decode_if_valid(data, _Files, path)
        if record and not _has_ended(record):
            files.add(path)
            if is_claim:
                files.update(record.files)
                since = min(since, stat.modified)
    return files, since


@contextmanager
def removing(storage: Storage, files: Collection[str]) -> Iterator[Callable[[str], None]]:
    """Post a notice of removal. Yields a function that deletes a file, unless the notice has expired."""
    name, data = f"claims/remove-{os.urandom(12).hex()}", _record(files)
    posted, done = time.monotonic(), threading.Event()

    def is_live() -> bool:
        return time.monotonic() - posted < NOTICE_SECONDS / 2

    def renew() -> None:
        nonlocal posted
        while not done.wait(_RENEWAL_SECONDS):
            with suppress(StoreError):
                started = time.monotonic()
                storage.write(name, data, durable=False)
                posted = started if is_live() else posted  # A writer may have ignored an expired notice.

    def delete(file: str) -> None:
        if not is_live():
            raise StoreError(f"gc stalled for too long to continue safely in {storage.location}. Run it again.")
        storage.delete(file)

    storage.write(name, data, durable=False)
    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield delete
    finally:
        done.set()
        thread.join()
        storage.delete(name)
