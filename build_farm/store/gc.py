"""`gc`: removing what no kept release needs. It touches only files whose names it knows."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec import Struct

from build_farm.model.errors import DamagedStoreError, StoreError
from build_farm.model.results import Collected
from build_farm.model.variants import Built
from build_farm.store.backends.base import Stat, Storage
from build_farm.store.cache import segment_results
from build_farm.store.claims import CLAIM_SECONDS, WORK_IN_PROGRESS, claimed, removing
from build_farm.store.packs import Pack, open_pack
from build_farm.store.parallel import for_each
from build_farm.store.releases import layout_name, parse_layout, root_name
from build_farm.store.store import Store

_HEX = "[0-9a-f]{64}"
# In the order of removal, so that a kill never leaves a root without its layout, or a layout without its packs.
_FOLDERS = {
    "releases": rf"{_HEX}\.json",
    "layouts": rf"{_HEX}\.json",
    "notes": rf"{_HEX}\.json",
    "signatures": rf"{_HEX}\.json",
    "packs": _HEX,
    "cache": f"{_HEX}/{_HEX}",
    "staged": _HEX,
    "tmp": "[0-9a-f]{24}",
    "logs": r"[0-9a-f]{12}\..+",
    "claims": "(keep|remove)-[0-9a-f]{24}",
}
_DOCUMENTS = ("releases", "layouts", "notes", "signatures")


class _Survey(Struct):
    garbage: dict[str, Stat]
    kept: int
    claimed_since: float | None


def collect(store: Store, *, keep: int, age: float, dry_run: bool) -> Collected:
    """Keep what the refs name, `keep` earlier releases of each, and all that is younger than `age` seconds."""
    storage, now = store.storage, time.time()
    expander = _survey(store, keep, age, now)
    garbage = expander.garbage
    if garbage and not dry_run:
        with ExitStack() as stack:
            check = _give_notice(storage, garbage, stack)

            def remove(name: str) -> None:
                check()
                storage.delete(name)

            # Writers see the notice from here on. This second look finds those who came before it.
            expander = _survey(store, keep, age, now)
            garbage = {name: stat for name, stat in garbage.items() if name in expander.garbage or _is_expendable(name)}
            for folder in _FOLDERS:
                for_each(storage, remove, [name for name in garbage if _folder(name) == folder])
    releases = tuple(_digest(name) for name in garbage if _folder(name) == "releases")
    return Collected(
        dry_run,
        releases,
        tuple(garbage),
        sum(stat.size for stat in garbage.values()),
        expander.kept,
        expander.claimed_since,
    )


def _give_notice(storage: Storage, garbage: dict[str, Stat], stack: ExitStack) -> Callable[[], None]:
    """The notice takes room, and a full store is when `gc` is needed most."""
    names = set(map(_as_claimed, garbage))
    with suppress(StoreError):
        return stack.enter_context(removing(storage, names))
    try:
        for_each(storage, storage.delete, list(filter(_is_expendable, garbage)))
        return stack.enter_context(removing(storage, names))
    except StoreError as error:
        largest = max(garbage, key=lambda name: garbage[name].size * (not _is_expendable(name)))
        raise StoreError(
            f"gc must write a small file before it removes any: {error} If the store is full, delete {largest}, "
            "which no kept release needs, and run gc again."
        ) from None


def _is_expendable(name: str) -> bool:
    """No writer is harmed if it goes unannounced."""
    return _folder(name) in ("cache", "logs", "tmp")


def _survey(store: Store, keep: int, age: float, now: float) -> _Survey:
    storage = store.storage
    # Claims, then refs, then files: a writer gives up its claim only after it has moved its ref.
    needed, since = claimed(storage, now)
    named = {digest for ref in _pointers(store) for digest in ref[: 1 + keep]}
    files = {
        f"{folder}/{name}": stat
        for folder, pattern in _FOLDERS.items()
        for name, stat in storage.scan(folder).items()
        if re.fullmatch(pattern, name)
    }
    old = min(now - age, since)
    needed |= {name for name, stat in files.items() if stat.modified >= old}
    releases = named | {_digest(name) for name in needed if _folder(name) in ("releases", "layouts")}
    documents = [name for name in files if _folder(name) in _DOCUMENTS]
    needed |= {name for name in documents if _digest(name) in releases}
    for packs in for_each(storage, lambda digest: _packs(storage, digest, root_name(digest) in files), releases):
        needed |= packs
    needed |= {name for name in files if _folder(name) == "claims" and now - files[name].modified < CLAIM_SECONDS}
    needed |= {name for name in files if _as_claimed(name) in needed}
    needed |= _useful_segments(storage, files, needed)
    garbage = {name: stat for name, stat in files.items() if name not in needed}
    return _Survey(garbage, sum(root_name(digest) in files for digest in releases), since if since < now else None)


def _pointers(store: Store) -> list[tuple[str, ...]]:
    try:
        pointers = for_each(store.storage, store.pointer, store.refs())
    except DamagedStoreError as error:
        raise _unsafe(error) from None
    return [(pointer.release, *pointer.history) for pointer in pointers if pointer]


def _packs(storage: Storage, digest: str, has_root: bool) -> set[str]:
    data = storage.read(layout_name(digest))
    # Another `gc` may have just taken both.
    if data is None and not (has_root and storage.read(root_name(digest))):
        return set()
    try:
        return {f"packs/{name}" for names in parse_layout(digest, data).values() for name in names}
    except DamagedStoreError as error:
        raise _unsafe(error) from None


def _useful_segments(storage: Storage, files: dict[str, Stat], needed: set[str]) -> set[str]:
    """The old segments of the build cache that lead to a code object which stays."""

    def blobs(name: str) -> list[str]:
        pack = open_pack(name.removeprefix("packs/"), storage.open(name))
        return list(pack.places()) if isinstance(pack, Pack) else []

    def is_useful(name: str) -> bool:
        results = segment_results(name, storage.read(name))
        return results is None or any(isinstance(item, Built) and item.digest in code for item in results.values())

    if not (segments := [name for name in files if _folder(name) == "cache" and name not in needed]):
        return set()
    kept = needed & files.keys()
    code = {_digest(name) for name in kept if _folder(name) == "staged"}
    code.update(*for_each(storage, blobs, [name for name in kept if _folder(name) == "packs"]))
    return {name for name, useful in zip(segments, for_each(storage, is_useful, segments), strict=True) if useful}


def _unsafe(error: DamagedStoreError) -> DamagedStoreError:
    return DamagedStoreError(f"gc removed nothing, since it cannot tell what is needed: {error}")


def _folder(name: str) -> str:
    return name.partition("/")[0]


def _digest(name: str) -> str:
    return f"sha256:{name.partition('/')[2].removesuffix('.json')}"


def _as_claimed(name: str) -> str:
    return WORK_IN_PROGRESS if _folder(name) in ("staged", "tmp") else name
