"""How writers and `gc` keep out of each other's way, with no lock.

Each side first writes down the files that it relies on or will remove, and only then reads what the other side
has written. So at least one of the two sees the other. `gc` then spares the file, or the writer waits for the
removal to end and writes the file again.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from msgspec import Struct

from build_farm.model.errors import StoreError
from build_farm.model.release import FORMAT
from build_farm.store.backends.base import Storage
from build_farm.store.documents import decode, decode_if_sound, encode

# Stands for all that lies in staged/ and tmp/.
WORK_IN_PROGRESS = "staged/"
# What a killed process leaves is ignored after these times.
CLAIM_SECONDS = 24 * 3600
NOTICE_SECONDS = 60
_RENEWAL_SECONDS = 10


class _Files(Struct, frozen=True):
    format: int
    files: tuple[str, ...]


class Claim:
    """While it is open, `gc` spares the files that it names, and all that are written."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._written: list[str] = []
        self._files: set[str] = set()

    def __enter__(self) -> Self:
        self.keep([WORK_IN_PROGRESS])
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(StoreError):  # It expires, and a writer may lack the right to delete.
            for name in self._written:
                self._storage.delete(f"claims/{name}")

    def keep(self, files: Iterable[str]) -> None:
        """Those of `files` that exist when this returns will stay."""
        if not (new := set(files) - self._files):
            return
        self._written.append(name := f"keep-{os.urandom(12).hex()}")
        self._storage.write(f"claims/{name}", encode(_Files(FORMAT, tuple(sorted(new)))), durable=False)
        started = time.monotonic()
        while self._is_removing(new, name, time.monotonic() - started):
            time.sleep(0.2)
        self._files |= new

    def _is_removing(self, files: set[str], own: str, waited: float) -> bool:
        found = self._storage.scan("claims")
        now = found[own].modified + waited if own in found else time.time()  # By the storage's clock.
        for name, stat in found.items():
            if name.startswith("remove-") and now - stat.modified < NOTICE_SECONDS:
                notice = decode_if_sound(self._storage.read(f"claims/{name}"), _Files, f"claims/{name}")
                if notice and not files.isdisjoint(notice.files):
                    return True
        return False


def claimed(storage: Storage, now: float) -> tuple[set[str], float]:
    """The files that running writers rely on, and when the first of them began."""
    files: set[str] = set()
    since = now
    for name, stat in storage.scan("claims").items():
        is_live = name.startswith("keep-") and now - stat.modified < CLAIM_SECONDS
        if is_live and (data := storage.read(f"claims/{name}")):
            files.update(decode(data, _Files, f"claims/{name}").files)
            since = min(since, stat.modified)
    return files, since


@contextmanager
def removing(storage: Storage, files: Collection[str]) -> Iterator[Callable[[], None]]:
    """Give notice of a removal. Yields a check, to call before each deletion, that writers still heed it."""
    name, data = f"claims/remove-{os.urandom(12).hex()}", encode(_Files(FORMAT, tuple(sorted(files))))
    given, done = time.monotonic(), threading.Event()

    def is_heeded() -> bool:
        return time.monotonic() - given < NOTICE_SECONDS / 2

    def renew() -> None:
        nonlocal given
        while not done.wait(_RENEWAL_SECONDS):
            with suppress(StoreError):
                started = time.monotonic()
                storage.write(name, data, durable=False)
                given = started if is_heeded() else given  # A notice that lapsed may have been passed over.

    def check() -> None:
        if not is_heeded():
            raise StoreError(f"gc was held up for too long to go on safely in {storage.location}. Run it again.")

    storage.write(name, data, durable=False)
    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield check
    finally:
        done.set()
        thread.join()
        storage.delete(name)
