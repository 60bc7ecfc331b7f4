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

from build_farm.model.errors import StoreError
from build_farm.model.release import FORMAT
from build_farm.store.backends.base import Storage
from build_farm.store.documents import Versioned, decode, decode_if_valid, encode

# Names every file in staged/ and tmp/.
WORK_IN_PROGRESS = "staged/"
# The records of a killed process expire after these times.
CLAIM_SECONDS = 24 * 3600
NOTICE_SECONDS = 60
_RENEWAL_SECONDS = 10


class _Files(Versioned, frozen=True):
    files: tuple[str, ...]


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
            self._storage.write(f"claims/{name}", encode(_Files(FORMAT, tuple(sorted(new)))), durable=False)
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
            yield from notice.files


def claimed(storage: Storage, now: float) -> tuple[set[str], float]:
    """Return the files that running writers rely on, and when the first of them began."""
    files: set[str] = set()
    since = now
    for name, stat in storage.scan("claims").items():
        is_live = name.startswith("keep-") and now - stat.modified < CLAIM_SECONDS
        if is_live and (data := storage.read(f"claims/{name}")):
            files.update(decode(data, _Files, f"claims/{name}").files)
            since = min(since, stat.modified)
    return files, since


@contextmanager
def removing(storage: Storage, files: Collection[str]) -> Iterator[Callable[[str], None]]:
    """Post a notice of removal. Yields a function that deletes a file, unless the notice has expired."""
    name, data = f"claims/remove-{os.urandom(12).hex()}", encode(_Files(FORMAT, tuple(sorted(files))))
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
