"""The build cache: each job's result, by the job's key.

Jobs of one kernel, target, environment and toolchain form a group. A finished job adds a segment to its
group, and the end of a build merges them. The cache can always be rebuilt, so a damaged segment is a miss.
"""

from collections.abc import Collection, Mapping

import zstandard

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.errors import DamagedStoreError, NewerFormatError, StoreError
from build_farm.model.release import RELEASE_FORMAT
from build_farm.model.variants import Built, Failed
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.backends.parallel import for_each
from build_farm.store.documents import Versioned, decode, decompress, encode
from build_farm.store.pack_copier import PackCopier
from build_farm.store.pack_writer import PackWriter
from build_farm.store.publish import Objects

# A group, and a job of it.
Key = tuple[str, str]
Results = dict[Key, Built | Failed]

_PACKS_AT_ONCE = 64


class _Segment(Versioned, frozen=True):
    results: dict[str, Built | Failed]
    # So that a segment in another group's folder is not taken for that group's. Format 1 has none.
    group: str = ""


class Cache:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def read(self, group: str) -> dict[str, Built | Failed]:
        return self._read(group)[0]

    def add(self, group: str, results: Mapping[str, Built | Failed]) -> str:
        level = 3 if len(results) == 1 else 12
        data = zstandard.compress(encode(_Segment(RELEASE_FORMAT, dict(results), hex_of(group))), level)
        name = f"cache/{hex_of(group)}/{hex_of(digest_of(data))}"
        self._storage.write(name, data, durable=False)
        return name

    def merge(self, group: str, fresh: Mapping[str, Built | Failed]) -> None:
        """Leave one segment, in which `fresh` wins over what was cached before."""
        if len(self._storage.scan(f"cache/{hex_of(group)}")) > 1:
            results, segments = self._read(group)
            for name in segments - {self.add(group, results | dict(fresh))}:
                self._storage.delete(name)

    def segments(self, group: str) -> list[str]:
        return [f"cache/{hex_of(group)}/{name}" for name in self._storage.scan(f"cache/{hex_of(group)}")]

    def is_intact(self, segment: str) -> bool:
        return _matches_name(segment, self._storage.read(segment))

    def _read(self, group: str) -> tuple[dict[str, Built | Failed], set[str]]:
        folder = f"cache/{hex_of(group)}"
        results: dict[str, Built | Failed] = {}
        segments: set[str] = set()
        tried: set[str] = set()
        # A segment vanishes when a concurrent build merges it, so list again until nothing is new.
        while names := set(self._storage.scan(folder)) - tried:
            tried |= names
            for name in sorted(names):
                data = self._storage.read(f"{folder}/{name}")
                if (entries := segment_results(f"{folder}/{name}", data)) is not None:
                    results |= entries
                    segments.add(f"{folder}/{name}")
        return results, segments


def by_group(results: Results) -> dict[str, dict[str, Built | Failed]]:
    groups: dict[str, dict[str, Built | Failed]] = {}
    for (group, job), result in results.items():
        groups.setdefault(group, {})[job] = result
    return groups


def segment_results(name: str, data: bytes | None) -> dict[str, Built | Failed] | None:
    """Decode the segment `…/GROUP/HEX`. None if it is of a newer format, which must be neither merged nor removed."""
    try:
        if data and _matches_name(name, data):
            segment = decode(decompress(data, name), _Segment, name, RELEASE_FORMAT)
            return segment.results if segment.group in ("", name.split("/")[-2]) else {}
    except NewerFormatError:
        return None
    except DamagedStoreError:
        pass
    return {}


def _matches_name(name: str, data: bytes | None) -> bool:
    return data is not None and name.endswith(hex_of(digest_of(data)))


class SharedCache:
    """A cache that machines share: the `cache/` and `packs/` of another store. Its first error only disables it."""

    def __init__(self, remote: Storage, local: Objects, *, read_only: bool) -> None:
        self.location = remote.location
        self.error: StoreError | None = None
        self._cache, self._remote = Cache(remote), FileRemote(remote)
        self._local = local
        self._read_only = read_only or not remote.writable
        # Code objects that its segments name, and its packs lack.
        self._lost: set[str] = set()
        self._seen: dict[str, dict[str, Built | Failed]] = {}

    def pull(self, jobs: Collection[Key]) -> Results:
        """Copy the results of these jobs, with their code objects, into the local store, and return them."""
        try:
            if not jobs or self.error or not self._remote.exists():
                return {}
            self._read_groups(jobs)
            hits = {(group, job): self._seen[group][job] for group, job in jobs if job in self._seen[group]}
            missing = self._download(set(_code(hits)))
        except StoreError as error:
            self.error = error
            return {}
        self._lost |= missing
        hits = {key: item for key, item in hits.items() if isinstance(item, Failed) or missing.isdisjoint(item.blobs)}
        for group, entries in by_group(hits).items():
            Cache(self._local.storage).add(group, entries)
        return hits

    def push(self, results: Results, threads: int) -> None:
        """Upload those of `results` that it lacks. Their code objects are in the local store."""

        def is_new(group: str, job: str, item: Built | Failed) -> bool:
            return self._seen[group].get(job) != item or (
                isinstance(item, Built) and not self._lost.isdisjoint(item.blobs)
            )

        def add(group: tuple[str, dict[str, Built | Failed]]) -> None:
            self._cache.add(*group)
            self._cache.merge(*group)

        if not results or self.error or self._read_only:
            return
        try:
            self._remote.create()
            self._read_groups(results)
            new = {key: item for key, item in results.items() if is_new(*key, item)}
            if code := _code(new):
                self._upload(code, threads)
            for_each(self._remote, add, by_group(new).items())
        except StoreError as error:
            self.error = error

    def _download(self, code: set[str]) -> set[str]:
        """Copy the code objects that the local store lacks, and return those that were not found."""
        missing = code - self._local.intact(code)
        likely, others = self._remote.known_packs() if missing else ([], [])
        for names in (likely, *(others[at : at + _PACKS_AT_ONCE] for at in range(0, len(others), _PACKS_AT_ONCE))):
            missing -= PackCopier(self._remote, names).copy(missing, self._local).keys()
        return missing

    def _upload(self, code: list[str], threads: int) -> None:
        with self._remote.claim() as claim:
            writer = PackWriter(self._remote, claim)
            present = writer.locate(code, thorough=False)
            missing = [digest for digest in code if digest not in present]
            # Packed locally and copied as they are, so that nothing is compressed twice.
            placed = self._local.locate(missing)
            placed |= self._local.pack([(self._local.read(d) for d in missing if d not in placed)], threads)
            PackCopier(self._local.store, set(placed.values()), trim=True).copy(missing, writer)

    def _read_groups(self, jobs: Collection[Key]) -> None:
        new = list({group for group, _ in jobs} - self._seen.keys())
        self._seen.update(zip(new, for_each(self._remote, self._cache.read, new), strict=True))


def _code(results: Results) -> list[str]:
    """List the code objects of these results. Those of one group are adjacent, since they compress well together."""
    items = (item for group in by_group(results).values() for item in group.values())
    return list(dict.fromkeys(blob for item in items if isinstance(item, Built) for blob in item.blobs))
