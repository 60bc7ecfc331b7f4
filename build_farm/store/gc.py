"""`gc`: removing what no kept release needs. It touches only files whose names it knows."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import compress

from build_farm.model.errors import DamagedStoreError, StoreError, UsageError
from build_farm.model.results import DEFAULT_AGE, DEFAULT_KEEP, Collected
from build_farm.model.variants import Built
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.registry import Location, open_storage
from build_farm.store.backends.remote import Part
from build_farm.store.cache import segment_results
from build_farm.store.claims import CLAIM_SECONDS, WORK_IN_PROGRESS, claimed, removing
from build_farm.store.pack_format import Pack
from build_farm.store.refs.moves import read_refs
from build_farm.store.releases import parse_layout

_HEX = "[0-9a-f]{64}"
# In the order of removal, so that a kill never leaves a root without its layout, or a layout without its packs.
_FOLDERS: dict[str, str] = {
    **dict.fromkeys(Part, rf"{_HEX}\.json"),
    "packs": _HEX,
    "cache": f"{_HEX}/{_HEX}",
    "staged": _HEX,
    "tmp": "[0-9a-f]{24}",
    "logs": r"[0-9a-f]{12}\..+",
    "claims": "(keep|remove)-[0-9a-f]{24}",
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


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
    try:
        garbage, kept, claimed_since = _survey(backend, keep, age, now)
        if garbage and not dry_run:
            with ExitStack() as stack:
                delete = _post_notice(storage, garbage, stack)
                # Writers see the notice from here on. A second survey finds those that began before it.
                confirmed, kept, claimed_since = _survey(backend, keep, age, now)
                garbage = {name: size for name, size in garbage.items() if name in confirmed or _is_expendable(name)}
                for folder in _FOLDERS:
                    for_each(storage, delete, _under(garbage, folder))
    except DamagedStoreError as error:
        raise DamagedStoreError(f"gc removed nothing, since it cannot tell what is needed: {error}") from None
    releases = tuple(map(_digest, _under(garbage, Part.ROOT)))
    return Collected(dry_run, releases, tuple(garbage), sum(garbage.values()), kept, claimed_since)


def _post_notice(storage: Storage, garbage: dict[str, int], stack: ExitStack) -> Callable[[str], None]:
    """Post the notice of removal. If the store is full, first make room by deleting expendable files."""
    names = set(map(_as_claimed, garbage))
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


def _survey(store: FileRemote, keep: int, age: float, now: float) -> tuple[dict[str, int], int, float | None]:
    """Return the size of each unneeded file, the number of releases kept, and when the oldest running writer began."""
    # Claims, then refs, then files: a writer gives up its claim only after it has moved its ref.
    needed, since = claimed(store.storage, now)
    releases = {digest for ref in read_refs(store) for digest in (ref.release, *ref.history[:keep])}
    files = {
        f"{folder}/{name}": stat
        for folder, pattern in _FOLDERS.items()
        for name, stat in store.storage.scan(folder).items()
        if re.fullmatch(pattern, name)
    }
    needed |= {name for name, stat in files.items() if stat.modified >= min(now - age, since)}
    releases.update(map(_digest, _under(needed, Part.ROOT, Part.LAYOUT)))
    needed |= {part.path(digest) for digest in releases for part in Part}
    needed.update(*for_each(store, lambda digest: _packs(store, digest, Part.ROOT.path(digest) in files), releases))
    needed |= {name for name in _under(files, "claims") if now - files[name].modified < CLAIM_SECONDS}
    needed = {name for name in files if name in needed or _as_claimed(name) in needed}
    needed |= _useful_segments(store, _under(files.keys() - needed, "cache"), needed)
    garbage = {name: stat.size for name, stat in files.items() if name not in needed}
    return garbage, len(_under(needed, Part.ROOT)), since if since < now else None


def _packs(store: FileRemote, digest: str, has_root: bool) -> set[str]:
    data = store.get_release(digest, Part.LAYOUT)
    # Another `gc` may have just removed both.
    if data is None and not (has_root and store.get_release(digest, Part.ROOT)):
        return set()
    return {f"packs/{name}" for names in parse_layout(digest, data).values() for name in names}


def _useful_segments(store: FileRemote, segments: list[str], kept: set[str]) -> set[str]:
    """Select the segments of the build cache that refer to a kept code object."""

    def blobs(name: str) -> Iterable[str]:
        with suppress(DamagedStoreError):
            return list(Pack(name.removeprefix("packs/"), store).places())
        return ()

    def is_useful(name: str) -> bool:
        results = segment_results(name, store.storage.read(name))
        return results is None or any(isinstance(item, Built) and item.digest in code for item in results.values())

    if not segments:
        return set()
    code = set(map(_digest, _under(kept, "staged"))).union(*for_each(store, blobs, _under(kept, "packs")))
    return set(compress(segments, for_each(store, is_useful, segments)))


def _under(names: Iterable[str], *folders: str) -> list[str]:
    return [name for name in names if name.partition("/")[0] in folders]


def _digest(name: str) -> str:
    return f"sha256:{name.partition('/')[2].removesuffix('.json')}"


def _as_claimed(name: str) -> str:
    return WORK_IN_PROGRESS if name.startswith(("staged/", "tmp/")) else name
