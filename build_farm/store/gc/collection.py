"""`gc`: removing the files that nothing needs, and rewriting those of which little is needed."""

import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from glob import escape, glob

from build_farm.model.errors import DamagedStoreError, StoreError, UsageError
from build_farm.model.results import DEFAULT_AGE, DEFAULT_KEEP, Collected
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.registry import Location, open_storage
from build_farm.store.backends.remote import Part
from build_farm.store.cache import Cache
from build_farm.store.claims import removing
from build_farm.store.gc.inventory import Inventory
from build_farm.store.gc.repacking import plan_repacking, repack
from build_farm.store.gc.survey import FOLDERS, Survey, as_claimed, digest_in, survey, under

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_COMPRESSING_THREADS = 4


def gc(
    *, store: Location = None, keep: int = DEFAULT_KEEP, older_than: str = DEFAULT_AGE, dry_run: bool = False
) -> Collected:
    """Remove all but what the refs name, `keep` earlier releases of each ref, and what is younger than `older_than`."""
    if keep < 0:
        raise UsageError(f"invalid --keep {keep}: give a number from 0.")
    if not (match := re.fullmatch(r"0|(\d{1,9}(?:\.\d+)?) ?([smhdw])", older_than.strip())):
        raise UsageError(f"invalid --older-than {older_than!r}: write 0, or a number with s, m, h, d or w, as in 7d.")
    age = float(match[1]) * _SECONDS[match[2]] if match[1] else 0
    storage, now = open_storage(store), time.time()
    backend = FileRemote(storage).require_existing().require_writable()
    inventory = Inventory(backend)
    take_survey = partial(survey, backend, inventory, keep, age, now)
    try:
        state = take_survey()
    except DamagedStoreError as error:
        raise DamagedStoreError(f"gc removed nothing, since it cannot tell what is needed: {error}") from None
    # Removal comes first, since repacking needs room.
    removed, state = (state.garbage, state) if dry_run else _sweep(storage, state, take_survey)
    plan = plan_repacking(inventory, state)
    repacked = [f"packs/{name}" for name in plan.sparse]
    if dry_run:
        removed |= {name: state.sizes[name] for name in (*repacked, *state.sparse_segments)}
        written = sum(plan.sparse.values())
    else:
        before, written = state.sizes, 0
        for name, results in state.sparse_segments.items():
            Cache(storage).add(digest_in(name), results)
            storage.delete(name)
            removed[name] = before[name]
        if repacked:
            repack(inventory, state, plan, _COMPRESSING_THREADS)
            emptied, state = _sweep(storage, take_survey(), take_survey)
            removed |= emptied
            written = sum(
                size for name, size in state.sizes.items() if name not in before and name.startswith("packs/")
            )
        _remove_empty_groups(storage)
    files = tuple(name for folder in FOLDERS for name in sorted(under(removed, folder)))
    releases, freed = tuple(map(digest_in, under(files, Part.ROOT))), max(sum(removed.values()) - written, 0)
    repacked = sorted(removed.keys() & repacked)
    return Collected(dry_run, releases, files, freed, state.kept_releases, state.claimed_since, tuple(repacked))


def _sweep(storage: Storage, first: Survey, take_survey: Callable[[], Survey]) -> tuple[dict[str, int], Survey]:
    """Delete what is garbage both in `first` and in a new survey. Return the size of each, and the latest survey."""
    if not first.garbage:
        return {}, first
    with ExitStack() as stack:
        delete = _post_notice(storage, first.garbage, stack)
        # Writers see the notice from here on. A second survey finds those that began before it.
        second = take_survey()
        garbage = {name: size for name, size in first.garbage.items() if name in second.garbage or _is_expendable(name)}
        for folder in FOLDERS:
            for_each(storage, delete, under(garbage, folder))
    return garbage, second


def _remove_empty_groups(storage: Storage) -> None:
    """Remove the empty folders of the build cache. Each edit of a kernel leaves one, and it takes a disk block."""
    for path in () if storage.remote else glob(f"{escape(storage.address)}/cache/{'[0-9a-f]' * 64}"):
        with suppress(OSError):
            os.rmdir(path)


def _post_notice(storage: Storage, garbage: dict[str, int], stack: ExitStack) -> Callable[[str], None]:
    """Post the notice of removal. If the store is full, first make room by deleting expendable files."""
    names = set(map(as_claimed, garbage))
    with suppress(StoreError):
        return stack.enter_context(removing(storage, names))
    try:
        for_each(storage, storage.delete, list(filter(_is_expendable, garbage)))
        return stack.enter_context(removing(storage, names))
    except StoreError as error:
        largest = max(garbage, key=lambda name: (not _is_expendable(name), garbage[name]))
        raise StoreError(
            f"gc must write a small file before it removes any: {error} If the store is full, delete {largest}, "
            "which no kept release needs, and run gc again."
        ) from None


def _is_expendable(name: str) -> bool:
    """Whether a file may be deleted without notice to writers."""
    return name.startswith(("cache/", "logs/", "tmp/"))
