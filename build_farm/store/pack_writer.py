"""Writing packs, and finding the blobs that a store's packs already hold."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.store.backends.parallel import for_each, in_order
from build_farm.store.backends.remote import Remote
from build_farm.store.claims import Claim
from build_farm.store.pack_format import Frame, Pack, compress, encode_pack

T = TypeVar("T", bytes, Frame)

# A larger frame compresses better, but reading one object from it takes longer.
FRAME_BYTES = 2 * 2**20
PACK_BYTES = 64 * 2**20


class PackWriter:
    """Adds blobs to a store. Every pack that it writes or reuses is claimed."""

    def __init__(self, store: Remote, claim: Claim) -> None:
        self.store = store
        self.claim = claim
        self._packs: dict[str, Pack] = {}
        self._verified: dict[str, bool] = {}

    def pack(self, groups: Iterable[Iterable[bytes]], threads: int) -> dict[str, str]:
        """Compress blobs in order and `write` them. No frame spans two groups."""
        runs = (run for group in groups for run in _batches(group, FRAME_BYTES))
        return self.write(in_order(compress, runs, threads))

    def write(self, frames: Iterable[Frame]) -> dict[str, str]:
        """Write as few packs as will hold the frames, and return the pack of each blob."""
        placed: dict[str, str] = {}
        for batch in _batches(frames, PACK_BYTES):
            data = encode_pack(batch)
            name = hex_of(digest_of(data))
            self.claim.keep([f"packs/{name}"])  # `gc` may be about to delete an identical pack.
            self.store.put_pack(name, data)
            self._packs.pop(name, None)
            self._verified[name] = True
            placed |= {digest: name for frame in batch for digest in frame.blobs}
        return placed

    def locate(self, digests: Collection[str], hints: Sequence[str] = (), *, thorough: bool = True) -> dict[str, str]:
        """Find an intact pack for each of `digests` that the store holds.

        A remote may have thousands of packs, so only the likely ones and the `hints` are searched. The others are
        searched too if `thorough`, and if most of `digests` are still missing.
        """
        if not digests:
            return {}
        likely, others = self.store.known_packs()
        present = {*hints, *likely, *others}
        placed = self._search({*hints, *likely}, present, digests)
        if others and thorough and len(placed) < len(digests) / 2:
            placed = self._search(others, present, digests)
        self.claim.keep(f"packs/{name}" for name in set(placed.values()))
        # A `gc` that began before the claim may have removed one meanwhile.
        present = self.store.has_packs(set(placed.values()))
        return {digest: name for digest, name in placed.items() if name in present}

    def claim_intact(self, names: Collection[str]) -> bool:
        """Claim these packs, and return whether all are present and intact."""
        self.claim.keep(f"packs/{name}" for name in names)
        with suppress(NewerFormatError, DamagedStoreError):
            return all(self._is_intact(self.opened(name)) for name in names)
        return False

    def share_indexes(self, local: Remote, names: Iterable[str]) -> None:
        """Open these packs with the indexes of their intact copies in `local`, to save downloading those."""

        def share(name: str) -> None:
            with suppress(NewerFormatError, DamagedStoreError):
                if (twin := Pack(name, local)).is_intact():
                    self.opened(name).share_index(twin)

        for_each(self.store, share, names)

    def opened(self, name: str) -> Pack:
        """Open a pack that was located or written."""
        if name not in self._packs:
            self._packs[name] = Pack(name, self.store)
        return self._packs[name]

    def _search(self, names: Iterable[str], present: set[str], digests: Collection[str]) -> dict[str, str]:
        """Search these packs, and those that are already open."""

        def keep_if_relevant(name: str) -> None:
            with suppress(NewerFormatError, DamagedStoreError):
                if (pack := Pack(name, self.store)).find(digests):
                    self._packs[name] = pack

        for_each(self.store, keep_if_relevant, set(names) - self._packs.keys())
        placed: dict[str, str] = {}
        missing = set(digests)
        # The largest first, so that a release needs few.
        for name in sorted(self._packs.keys() & present, key=lambda name: (-self._packs[name].file.size, name)):
            if (here := set(self._packs[name].find(missing))) and self._is_intact(self._packs[name]):
                placed.update(dict.fromkeys(here, name))
                missing -= here
        return placed

    def _is_intact(self, pack: Pack) -> bool:
        if pack.name not in self._verified:
            self._verified[pack.name] = pack.file.checksum == pack.name or pack.is_intact()
        return self._verified[pack.name]


def _batches(items: Iterable[T], limit: int) -> Iterator[list[T]]:
    """Group items in order. A batch ends once it has `limit` bytes."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + len(item)) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
