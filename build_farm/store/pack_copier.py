"""Copying blobs from the packs of one store into another, frame by frame, checking each blob."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from build_farm.model.errors import DamagedStoreError
from build_farm.model.results import TransferProgress
from build_farm.store.backends.parallel import for_each, in_order
from build_farm.store.backends.remote import Remote
from build_farm.store.documents import damaged, decompress
from build_farm.store.pack_format import CHUNK_BYTES, Frame, Pack, compress
from build_farm.store.pack_writer import PACK_BYTES, PackWriter

# A frame's offset and size.
Span = tuple[int, int]

_PACKS_AT_ONCE = 3
_RANGES_AT_ONCE = 4
# Frames this close together are read with one request.
_GAP_BYTES = 32 * 2**10
_SMALL_PACK_BYTES = PACK_BYTES // 8
_MAX_SMALL_PACKS = 6


class PackCopier:
    def __init__(self, source: Remote, *tiers: Collection[str], trim: bool = False) -> None:
        """Read from `tiers` of packs. A tier is opened only if those before it lack a blob.

        `trim` recompresses a frame if much of it is unwanted, which pays off where others will fetch it.
        """
        # The destination's pack for each blob that was copied, and why others were not.
        self.placed: dict[str, str] = {}
        self.errors: list[DamagedStoreError] = []
        self.copied_bytes = 0
        self._source = source
        self._tiers = list(tiers)
        self._trim = trim
        self._packs: list[Pack] = []
        self._cached: dict[tuple[str, Span], bytes] = {}

    def read(self, digests: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """Yield these blobs. Their frames are cached, so that `copy` need not download them again."""
        wanted = [(pack, _by_frame(pack, inside)) for pack, inside in self._find(digests)]
        downloads = for_each(self._source, lambda item: self._download(*item, None), wanted)
        for (pack, spans), frames in zip(wanted, downloads, strict=True):
            for span, data in frames.items():
                self._cached[pack.name, span] = data
                yield from _blobs(pack, data, spans[span])[0].items()

    def copy(
        self, digests: Collection[str], to: PackWriter, progress: TransferProgress | None = None
    ) -> dict[str, str]:
        """Write one pack for each source pack, and return `placed`. A pack that is copied whole keeps its name."""
        # Progress follows the slow side.
        reading, writing = (progress, None) if self._source.remote else (None, progress)

        def copy_pack(item: tuple[Pack, set[str]]) -> int:
            try:
                frames = self.frames(*item, reading)
            except DamagedStoreError as error:
                self.errors.append(error)
                return 0
            self.placed.update(to.write(frames))
            if writing:
                writing.moved(_size(*item))
            return sum(map(len, frames))

        wanted = self._find(digests)
        if progress:
            progress.planned(sum(_size(*item) for item in wanted))
        self.copied_bytes += sum(in_order(copy_pack, wanted, _PACKS_AT_ONCE))
        return self.placed

    def frames(self, pack: Pack, digests: set[str], progress: TransferProgress | None = None) -> list[Frame]:
        wanted, frames = _by_frame(pack, digests), []
        for span, data in self._download(pack, wanted, progress).items():
            blobs, whole = _blobs(pack, data, wanted[span])
            if self._trim and sum(map(len, blobs.values())) < whole * 3 / 4:
                frames.append(compress(list(blobs.values())))
            else:
                places = pack.find(blobs.keys())
                frames.append(Frame({digest: (at.start, at.length) for digest, at in places.items()}, data))
        return frames

    def _find(self, digests: Collection[str]) -> list[tuple[Pack, set[str]]]:
        """Find the pack of each blob. Small packs come first: an edit adds one, and its index is cheap to read."""
        matches, missing, searched = [], set(digests), 0
        while missing and (searched < len(self._packs) or self._tiers):
            if searched == len(self._packs):
                opened = for_each(self._source, self._open, sorted(self._tiers.pop(0)))
                self._packs += sorted(filter(None, opened), key=lambda pack: pack.count)
            # As many packs as could hold all that is missing are read at once.
            batch, capacity = [], 0
            while searched < len(self._packs) and capacity < max(len(missing), searched):
                batch.append(self._packs[searched])
                capacity, searched = capacity + batch[-1].count, searched + 1
            found = for_each(self._source, partial(Pack.find, digests=missing), batch)
            for pack, places in zip(batch, found, strict=True):
                if here := missing.intersection(places):
                    matches.append((pack, here))
                    missing -= here
        return matches

    def _open(self, name: str) -> Pack | None:
        try:
            return Pack(name, self._source)
        except DamagedStoreError as error:
            self.errors.append(error)
            return None

    def _download(self, pack: Pack, spans: Collection[Span], progress: TransferProgress | None) -> dict[Span, bytes]:
        """Read compressed frames, in the order of the file."""

        def read_range(run: Sequence[Span]) -> dict[Span, bytes]:
            start = run[0][0]
            data = pack.file.read(start, sum(run[-1]) - start)
            if progress:
                progress.moved(sum(size for _, size in run))
            return {(offset, size): data[offset - start : offset - start + size] for offset, size in run}

        frames = {span: self._cached[pack.name, span] for span in spans if (pack.name, span) in self._cached}
        if progress:
            progress.moved(sum(map(len, frames.values())))
        for part in in_order(read_range, _runs(pack, sorted(set(spans) - frames.keys())), _RANGES_AT_ONCE):
            frames |= part
        return dict(sorted(frames.items()))


def packs_to_merge(writer: PackWriter, names: Collection[str]) -> list[str]:
    """Each edit adds a small pack to a target's, so those are merged once they are many."""
    if len(names) <= _MAX_SMALL_PACKS:
        return []
    sizes = {name: writer.opened(name).file.size for name in names}
    small = sorted((name for name in names if sizes[name] < _SMALL_PACK_BYTES), key=lambda name: (-sizes[name], name))
    return small[_MAX_SMALL_PACKS // 2 :] if len(small) > _MAX_SMALL_PACKS else []


def merge_packs(writer: PackWriter, names: Sequence[str], placed: Mapping[str, str]) -> dict[str, str]:
    """Copy the blobs that are `placed` in these packs to a new one, and return the new pack of each."""
    copier = PackCopier(writer.store)
    wanted = ((name, {digest for digest, pack in placed.items() if pack == name}) for name in names)
    return writer.write(frame for name, blobs in wanted for frame in copier.frames(writer.opened(name), blobs))


def _by_frame(pack: Pack, digests: set[str]) -> dict[Span, list[str]]:
    places, frames = pack.find(digests), dict[Span, list[str]]()
    for digest in sorted(digests, key=lambda digest: places[digest].start):
        frames.setdefault((places[digest].offset, places[digest].size), []).append(digest)
    return frames


def _size(pack: Pack, digests: set[str]) -> int:
    return sum(size for _, size in _by_frame(pack, digests))


def _blobs(pack: Pack, data: bytes, digests: Sequence[str]) -> tuple[dict[str, bytes], int]:
    """Extract and check the blobs of one frame. Also return the frame's decompressed size."""
    frame = decompress(data, f"{digests[0]} in packs/{pack.name}")
    places = pack.find(digests)
    return {digest: pack.extract(frame, digest, places[digest]) for digest in digests}, len(frame)


def _runs(pack: Pack, spans: Sequence[Span]) -> list[list[Span]]:
    """Group sorted frames into the ranges to request."""
    runs: list[list[Span]] = []
    end = 0
    for offset, size in spans:
        if offset < end or offset + size > pack.file.size:
            raise damaged(f"packs/{pack.name}", "its index has overlapping or out-of-range frames")
        if runs and offset - end <= _GAP_BYTES and offset + size - runs[-1][0][0] <= CHUNK_BYTES:
            runs[-1].append((offset, size))
        else:
            runs.append([(offset, size)])
        end = offset + size
    return runs
