"""Moving what is still used out of sparse and fragmented packs.

Repacking is a writer like any other: under a claim it adds packs, and then changes layouts. It deletes nothing. The
old packs are garbage once no layout lists them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from msgspec import Struct

from build_farm.model.errors import DamagedStoreError
from build_farm.store import pack_writer
from build_farm.store.backends.parallel import for_each
from build_farm.store.documents import damaged
from build_farm.store.gc.inventory import Inventory
from build_farm.store.gc.survey import LEAST_USED, Survey, pack_files
from build_farm.store.pack_format import Pack
from build_farm.store.pack_writer import PackWriter
from build_farm.store.releases import Layout, MissingPackError, claim_release, replace_layout

_MOST_SMALL_FRAMES = 4


class Repacking(Struct, frozen=True):
    # The packs to empty, each with an estimate of its bytes that are used.
    sparse: dict[str, int]
    # The releases that list one of them.
    releases: list[str]
    # The one pack in which each used blob counts as used.
    homes: dict[str, str]


def plan_repacking(inventory: Inventory, survey: Survey) -> Repacking:
    """Choose the packs to empty. A damaged release is left alone, with all its packs."""
    layouts, protected = dict(survey.layouts), set(survey.protected)
    while True:
        plan = _plan(inventory, survey, layouts, protected)
        broken = [digest for digest in plan.releases if not _is_whole(inventory, survey, plan, digest)]
        if not broken:
            return plan
        protected.update(*(pack_files(layouts.pop(digest)) for digest in broken))


def repack(inventory: Inventory, survey: Survey, plan: Repacking, threads: int) -> None:
    store, homes = inventory.store, dict(plan.homes)
    # Another `gc` has repacked these releases meanwhile if a pack is gone, and the next run sees what is left to do.
    with store.claim() as claim, suppress(MissingPackError):
        for digest in plan.releases:
            claim_release(store, claim, digest, survey.layouts[digest])
        writer = PackWriter(store, claim)
        for target in sorted({target for digest in plan.releases for target in survey.layouts[digest]}):
            shards = list(dict.fromkeys(chain(*(survey.shards[digest].get(target, ()) for digest in plan.releases))))
            code = dict.fromkeys(chain(*(inventory.code[shard] for shard in shards)))
            # As a build packs them: a frame for each shard, and then the code objects in the shards' order.
            groups = [*([shard] for shard in shards), code]
            moving = [[blob for blob in group if homes[blob] in plan.sparse] for group in groups]
            homes |= writer.pack((_read(writer, plan.homes, group) for group in moving), threads)
        for digest in plan.releases:
            layout = _layout(inventory, survey.shards[digest], homes)
            claim_release(store, claim, digest, layout)
            replace_layout(store, digest, survey.layouts[digest], layout)


def _plan(inventory: Inventory, survey: Survey, layouts: dict[str, Layout], protected: set[str]) -> Repacking:
    used = inventory.blobs({shard for digest in layouts for shard in chain(*survey.shards[digest].values())})
    names = {name for layout in layouts.values() for name in chain(*layout.values())}
    held = {name: used.intersection(inventory.places(name)) for name in names}
    # A blob that several packs hold counts in one: a pack that stays anyway, or else the fullest.
    order = sorted(names, key=lambda name: (f"packs/{name}" in protected, len(held[name]), name))
    homes = {blob: name for name in order for blob in held[name]}

    def used_part(name: str) -> float:
        with suppress(DamagedStoreError):
            return _used_part(Pack(name, inventory.store), {blob for blob in held[name] if homes[blob] == name})
        return 1

    candidates = [name for name in order if held[name] and f"packs/{name}" in survey.sizes.keys() - protected]
    parts = dict(zip(candidates, for_each(inventory.store, used_part, candidates), strict=True))
    chosen = {name for name in candidates if parts[name] < LEAST_USED}
    for target in {target for layout in layouts.values() for target in layout}:
        packs = parts.keys() & chain(*(layout.get(target, ()) for layout in layouts.values()))
        chosen |= _fragmented(inventory, {name: held[name] - inventory.code.keys() for name in packs})
    sparse = {name: int(survey.sizes[f"packs/{name}"] * parts[name]) for name in chosen}
    releases = [digest for digest, layout in layouts.items() if not sparse.keys().isdisjoint(chain(*layout.values()))]
    return Repacking(sparse, releases, homes)


def _fragmented(inventory: Inventory, code: dict[str, set[str]]) -> set[str]:
    """Select the packs whose code objects lie in small frames, if those are many.

    Each edit adds such a frame, and small kernels take several times less room when they are compressed together.
    """
    small = {}
    for name, blobs in code.items():
        places = [inventory.places(name)[blob] for blob in blobs]
        frames = len({place.offset for place in places})
        if sum(place.length for place in places) < frames * pack_writer.FRAME_BYTES / 4:
            small[name] = frames
    return set(small) if sum(small.values()) > _MOST_SMALL_FRAMES else set()


def _used_part(pack: Pack, used: set[str]) -> float:
    """Estimate the part of a pack's frames that `used` fills. A frame's blobs are taken to compress equally well."""
    lengths, ends = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for blob, place in pack.places().items():
        frame = place.offset, place.size
        lengths[frame] += place.length if blob in used else 0
        ends[frame] = max(ends[frame], place.start + place.length, 1)
    # A fetch copies whole frames, and indexes only what it wants. A push trims them, so a remote's index tells enough.
    for offset, size in () if pack.file.remote else list(ends):
        ends[offset, size] = max(ends[offset, size], pack.frame_length(offset))
    return sum(frame[1] * lengths[frame] / ends[frame] for frame in ends) / max(sum(size for _, size in ends), 1)


def _is_whole(inventory: Inventory, survey: Survey, plan: Repacking, digest: str) -> bool:
    blobs = inventory.blobs(list(chain(*survey.shards[digest].values())))
    if not blobs <= plan.homes.keys():
        return False
    names = {plan.homes[blob] for blob in blobs}.union(*survey.layouts[digest].values())
    return all(for_each(inventory.store, inventory.is_intact, names))


def _layout(inventory: Inventory, shards: dict[str, list[str]], homes: dict[str, str]) -> Layout:
    return {target: tuple(sorted({homes[blob] for blob in inventory.blobs(shards[target])})) for target in shards}


def _read(writer: PackWriter, homes: dict[str, str], blobs: Iterable[str]) -> Iterator[bytes]:
    for digest in blobs:
        if (blob := writer.opened(homes[digest]).read(digest)) is None:
            raise damaged(f"packs/{homes[digest]}", f"it no longer lists {digest}")
        yield blob
