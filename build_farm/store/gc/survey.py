"""Deciding which files of a store are needed. Only files with known names are considered."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from glob import escape, glob
from itertools import chain

from msgspec import Struct

from build_farm.model.errors import DamagedStoreError
from build_farm.model.variants import Built, Failed
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.remote import Part
from build_farm.store.cache import segment_results
from build_farm.store.claims import WORK_IN_PROGRESS, read_claims
from build_farm.store.gc.inventory import Inventory
from build_farm.store.refs.moves import read_refs
from build_farm.store.releases import Layout, parse_layout

_HEX = "[0-9a-f]{64}"
# In the order of removal, so that a kill never leaves a root without its layout, or a layout without its packs.
FOLDERS: dict[str, str] = {
    **dict.fromkeys(Part, rf"{_HEX}\.json"),
    "packs": _HEX,
    "cache": f"{_HEX}/{_HEX}",
    "staged": _HEX,
    "tmp": "[0-9a-f]{24}",
    "logs": r"[0-9a-f]{12}\.[^/]+",
    "claims": "(keep|remove)-[0-9a-f]{24}",
}
# A pack or a cache segment is rewritten once less than this part of it is used.
LEAST_USED = 2 / 3


class Survey(Struct, frozen=True):
    sizes: dict[str, int]
    garbage: dict[str, int]
    # Files that stay as they are, used or not: the young, the claimed, and those of releases that cannot be read.
    protected: set[str]
    # Of each kept release that can be read, by its digest: the packs and the shards of each target.
    layouts: dict[str, Layout]
    shards: dict[str, dict[str, list[str]]]
    # The results to keep of each cache segment that is to be rewritten.
    sparse_segments: dict[str, dict[str, Built | Failed]]
    kept_releases: int
    # When the oldest running writer began.
    claimed_since: float | None


def survey(store: FileRemote, inventory: Inventory, keep: int, age: float, now: float) -> Survey:
    storage = store.storage
    # Claims, then refs, then files: a writer gives up its claim only after it has moved its ref.
    claimed, since = read_claims(storage, now)
    _check_links(storage)
    releases = {digest for ref in read_refs(store) for digest in (ref.release, *ref.history[:keep])}
    files = {
        f"{folder}/{name}": stat
        for folder, pattern in FOLDERS.items()
        for name, stat in storage.scan(folder).items()
        if re.fullmatch(pattern, name)
    }
    protected = {name for name in files if name in claimed or as_claimed(name) in claimed} | _linked(storage, files)
    young = {name for name, stat in files.items() if stat.modified >= min(now - age, since)}
    protected |= young.difference(under(young, "claims"))
    releases.update(map(digest_in, under(claimed | protected, Part.ROOT, Part.LAYOUT)))
    ordered = sorted(releases)
    read = for_each(store, lambda digest: _layout(store, digest, Part.ROOT.path(digest) in files), ordered)
    layouts, shards = {}, {}
    for digest, layout in zip(ordered, read, strict=True):
        if layout and (by_target := inventory.shards(digest, frozenset(layout))) is not None:
            layouts[digest], shards[digest] = layout, by_target
        else:
            protected |= pack_files(layout) & files.keys()
    kept_shards = {shard for by_target in shards.values() for shard in chain(*by_target.values())}
    used = inventory.blobs(kept_shards)
    needed = protected.union(*map(pack_files, layouts.values())) | {part.path(d) for d in releases for part in Part}
    protected |= _last_copies(inventory, used, _packs(files.keys() - needed), _packs(files.keys() & needed))
    needed |= protected
    newest_first = sorted(under(files.keys() - needed, "cache"), key=lambda name: (-files[name].modified, name))
    segments, sparse = _useful_segments(storage, inventory, newest_first, kept_shards, protected)
    sizes = {name: stat.size for name, stat in files.items()}
    garbage = {name: size for name, size in sizes.items() if name not in needed and name not in segments}
    kept = len(under(files.keys() & needed, Part.ROOT))
    return Survey(sizes, garbage, protected, layouts, shards, sparse, kept, since if since < now else None)


def under(names: Iterable[str], *folders: str) -> list[str]:
    return [name for name in names if name.partition("/")[0] in folders]


def digest_in(name: str) -> str:
    return f"sha256:{name.split('/')[1].removesuffix('.json')}"


def as_claimed(name: str) -> str:
    return WORK_IN_PROGRESS if name.startswith(("staged/", "tmp/")) else name


def pack_files(layout: Layout) -> set[str]:
    return {f"packs/{name}" for name in chain(*layout.values())}


def _packs(files: Iterable[str]) -> list[str]:
    return [name.removeprefix("packs/") for name in under(files, "packs")]


def _check_links(storage: Storage) -> None:
    """Refuse a broken link among the refs, which may lead to a volume that is not mounted."""
    for pattern in () if storage.remote else ("refs", "refs/*", "refs/*/*"):
        for path in glob(f"{escape(storage.address)}/{pattern}"):
            if os.path.islink(path) and not os.path.exists(path):
                raise DamagedStoreError(f"{path} is a broken link. Restore {os.readlink(path)}, or delete the link.")


def _linked(storage: Storage, files: Iterable[str]) -> set[str]:
    """Select the files in folders that are symbolic links, since another store's refs may reach them."""
    if storage.remote:
        return set()
    top = os.path.realpath(storage.address)
    folders = {name: os.path.join(top, os.path.dirname(name)) for name in files}
    linked = {folder for folder in set(folders.values()) if os.path.realpath(folder) != folder}
    return {name for name, folder in folders.items() if folder in linked}


def _layout(store: FileRemote, digest: str, has_root: bool) -> Layout:
    data = store.get_release(digest, Part.LAYOUT)
    # Another `gc` may have just removed both.
    if data is None and not (has_root and store.get_release(digest, Part.ROOT)):
        return {}
    return parse_layout(digest, data)


def _last_copies(inventory: Inventory, used: set[str], unlisted: list[str], kept: list[str]) -> set[str]:
    """Select the packs that no layout lists, but on which readers fall back because a listed one is damaged."""
    if not used:
        return set()
    for_each(inventory.store, inventory.places, [*unlisted, *kept])
    copies = {name: used.intersection(inventory.places(name)) for name in unlisted}
    at_risk = set[str]().union(*copies.values())
    for name in kept:
        if not at_risk.isdisjoint(inventory.places(name)) and inventory.is_intact(name):
            at_risk.difference_update(inventory.places(name))
    return {f"packs/{name}" for name, blobs in copies.items() if not at_risk.isdisjoint(blobs)}


def _useful_segments(
    storage: Storage, inventory: Inventory, segments: list[str], shards: set[str], protected: set[str]
) -> tuple[set[str], dict[str, dict[str, Built | Failed]]]:
    """Select the segments of the build cache that name a kept code object, and say what to keep of the sparse ones.

    An edit that changes no code leaves one more segment with the same objects. So an object keeps only the first of
    `segments` that name it: one for each kept shard that does, and a spare for another builder.
    """
    if not segments:
        return set(), {}
    quota = Counter(chain(*(set(inventory.code[shard]) for shard in shards)))
    pending = for_each(storage, inventory.places, _packs(protected))
    quota.update(set(quota).union(map(digest_in, under(protected, "staged")), *pending))
    useful, sparse = set(), {}
    read = for_each(storage, lambda name: segment_results(name, storage.read(name)), segments)
    for name, results in zip(segments, read, strict=True):
        kept = {job: item for job, item in (results or {}).items() if isinstance(item, Failed) or item.digest in quota}
        code = {item.digest for item in kept.values() if isinstance(item, Built)}
        if results is None or any(quota[digest] > 0 for digest in code):
            useful.add(name)
            quota.subtract(code)
            if results and len(kept) < len(results) * LEAST_USED:
                sparse[name] = kept
    return useful, sparse
