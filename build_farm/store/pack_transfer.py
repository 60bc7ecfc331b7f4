"""Moving blobs from the packs of one store into another, frame by frame, with each blob checked."""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from build_farm.model.errors import DamagedStoreError
from build_farm.model.results import TransferProgress
from build_farm.store.backends.base import Storage
from build_farm.store.documents import damaged, decompress
from build_farm.store.objects import PACK_BYTES, Objects
from build_farm.store.packs import CHUNK_BYTES, Frame, Pack, compress, open_pack
from build_farm.store.parallel import for_each, in_order

Span = tuple[int, int]

_PACKS_AT_ONCE = 3
_RANGES_AT_ONCE = 4
# Frames that lie this close are read with one request.
_GAP_BYTES = 32 * 2**10
_SMALL_PACK_BYTES = PACK_BYTES // 8
_MOST_SMALL_PACKS = 6


class Hauled(Struct):
    # The destination's pack for each blob that arrived.
    placed: dict[str, str]
    bytes: int


class Haul:
    def __init__(self, source: Storage, *tiers: Collection[str], trim: bool = False) -> None:
        """Each tier names packs of `source`, which are opened only if the tiers before it lack a blob.

        `trim` compresses a frame again if much of it is not wanted, which pays where others will fetch it.
        """
        # Why blobs did not arrive.
        self.troubles: list[DamagedStoreError] = []
        self._source = source
        self._tiers = list(tiers)
        self._trim = trim
        self._packs: list[Pack] = []
        self._read_before: dict[tuple[str, Span], bytes] = {}

    def read(self, digests: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """These blobs. Their frames are kept, so that `carry` need not ask for them again."""

        def frames(item: tuple[Pack, set[str]]) -> dict[Span, bytes]:
            return self._download(item[0], _by_frame(*item), None)

        found = self._find(digests)
        for (pack, own), data in zip(found, for_each(self._source, frames, found), strict=True):
            for span, inside in _by_frame(pack, own).items():
                self._read_before[pack.name, span] = data[span]
                yield from _blobs(pack, data[span], inside)[0].items()

    def carry(self, digests: Collection[str], to: Objects, progress: TransferProgress | None = None) -> Hauled:
        """Write one pack for each pack of the source. A pack that is wanted whole keeps its bytes, so its name."""
        # Progress follows the side that is slow.
        reading, writing = (progress, None) if self._source.remote else (None, progress)

        def one(item: tuple[Pack, set[str]]) -> Hauled:
            try:
                frames = self.frames(*item, reading)
            except DamagedStoreError as error:
                self.troubles.append(error)
                return Hauled({}, 0)
            placed = to.write(frames)
            if writing:
                writing.moved(_size(*item))
            return Hauled(placed, sum(len(frame.data) for frame in frames))

        found = self._find(digests)
        if progress:
            progress.planned(sum(_size(*item) for item in found))
        parts = list(in_order(one, found, _PACKS_AT_ONCE))
        return Hauled({d: name for part in parts for d, name in part.placed.items()}, sum(p.bytes for p in parts))

    def frames(self, pack: Pack, digests: set[str], progress: TransferProgress | None = None) -> list[Frame]:
        wanted, frames = _by_frame(pack, digests), []
        for span, data in self._download(pack, wanted, progress).items():
            blobs, whole = _blobs(pack, data, wanted[span])
            if self._trim and sum(map(len, blobs.values())) < whole * 3 / 4:
                frames.append(compress(list(blobs.values())))
            else:
                places = {digest: pack.places()[digest] for digest in blobs}
                frames.append(Frame({digest: (at.start, at.length) for digest, at in places.items()}, data))
        return frames

    def _find(self, digests: Collection[str]) -> list[tuple[Pack, set[str]]]:
        """Small packs are searched first: what an edit adds lies in one, and its index is cheap to read."""
        found, missing, searched = [], set(digests), 0
        while missing and (searched < len(self._packs) or self._tiers):
            if searched == len(self._packs):
                self._open(self._tiers.pop(0))
            # As many packs as could hold all that is missing are read at once.
            wave, room = [], 0
            while searched < len(self._packs) and room < max(len(missing), searched):
                wave.append(self._packs[searched])
                room, searched = room + wave[-1].count, searched + 1
            for pack, places in zip(wave, for_each(self._source, Pack.places, wave), strict=True):
                if here := missing.intersection(places):
                    found.append((pack, here))
                    missing -= here
        return found

    def _open(self, names: Collection[str]) -> None:
        opened = for_each(self._source, lambda name: open_pack(name, self._source.open(f"packs/{name}")), sorted(names))
        self.troubles += [pack for pack in opened if not isinstance(pack, Pack)]
        self._packs += sorted((pack for pack in opened if isinstance(pack, Pack)), key=lambda pack: pack.count)

    def _download(self, pack: Pack, spans: Collection[Span], progress: TransferProgress | None) -> dict[Span, bytes]:
        """The compressed frames, in the order of the file."""

        def one(run: Sequence[Span]) -> dict[Span, bytes]:
            start = run[0][0]
            data = pack.file.read(start, sum(run[-1]) - start)
            if progress:
                progress.moved(sum(size for _, size in run))
            return {(offset, size): data[offset - start : offset - start + size] for offset, size in run}

        frames = {span: self._read_before[pack.name, span] for span in spans if (pack.name, span) in self._read_before}
        if progress:
            progress.moved(sum(map(len, frames.values())))
        for part in in_order(one, _runs(pack, sorted(set(spans) - frames.keys())), _RANGES_AT_ONCE):
            frames |= part
        return dict(sorted(frames.items()))


def consolidated(objects: Objects, placed: dict[str, str]) -> set[str]:
    """The packs that hold a target's blobs. Each edit adds a small one, so those are merged when they are many."""
    by_pack: dict[str, set[str]] = {}
    for digest, name in placed.items():
        by_pack.setdefault(name, set()).add(digest)
    if len(by_pack) <= _MOST_SMALL_PACKS:
        return set(by_pack)
    sizes = {name: objects.opened(name).file.size for name in by_pack}
    small = sorted((name for name in by_pack if sizes[name] < _SMALL_PACK_BYTES), key=lambda name: (-sizes[name], name))
    merged = small[_MOST_SMALL_PACKS // 2 :] if len(small) > _MOST_SMALL_PACKS else []
    haul = Haul(objects.storage)
    frames = (frame for name in merged for frame in haul.frames(objects.opened(name), by_pack[name]))
    return (by_pack.keys() - merged) | set(objects.write(frames).values())


def _by_frame(pack: Pack, digests: set[str]) -> dict[Span, list[str]]:
    places, frames = pack.places(), dict[Span, list[str]]()
    for digest in sorted(digests, key=lambda digest: places[digest].start):
        frames.setdefault((places[digest].offset, places[digest].size), []).append(digest)
    return frames


def _size(pack: Pack, digests: set[str]) -> int:
    return sum(size for _, size in _by_frame(pack, digests))


def _blobs(pack: Pack, data: bytes, digests: Sequence[str]) -> tuple[dict[str, bytes], int]:
    """The blobs of one frame, checked, and the frame's raw size."""
    frame = decompress(data, f"{digests[0]} in packs/{pack.name}")
    return {digest: pack.cut(frame, digest, pack.places()[digest]) for digest in digests}, len(frame)


def _runs(pack: Pack, spans: Sequence[Span]) -> list[list[Span]]:
    runs: list[list[Span]] = []
    end = 0
    for offset, size in spans:
        if offset < end or offset + size > pack.file.size:
            raise damaged(f"packs/{pack.name}", "its index places frames where none can be")
        if runs and offset - end <= _GAP_BYTES and offset + size - runs[-1][0][0] <= CHUNK_BYTES:
            runs[-1].append((offset, size))
        else:
            runs.append([(offset, size)])
        end = offset + size
    return runs
