"""The build cache: what each job yielded, by the job's key.

Jobs of one kernel, target, environment and toolchain form a group. A finished job adds a segment to its
group, and the end of a build merges them. The cache can always be rebuilt, so a damaged segment is a miss.
"""

from collections.abc import Mapping

import zstandard
from msgspec import Struct

from build_farm.model.encoding import canonical, digest_of, hex_of
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.model.release import RELEASE_FORMAT
from build_farm.model.variants import Built, Failed
from build_farm.store.backends.base import Storage
from build_farm.store.documents import decode, decompress

# A group, and a job of it.
Key = tuple[str, str]
Results = dict[Key, Built | Failed]


class _Segment(Struct, frozen=True):
    format: int
    results: dict[str, Built | Failed]


class Cache:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def read(self, group: str) -> dict[str, Built | Failed]:
        return self._read(group)[0]

    def add(self, group: str, results: Mapping[str, Built | Failed]) -> str:
        level = 3 if len(results) == 1 else 12
        data = zstandard.compress(canonical(_Segment(RELEASE_FORMAT, dict(results))).encode(), level)
        name = f"cache/{hex_of(group)}/{hex_of(digest_of(data))}"
        self._storage.write(name, data, durable=False)
        return name

    def merge(self, group: str, fresh: Mapping[str, Built | Failed]) -> None:
        """Leave one segment, in which `fresh` wins over what was cached before."""
        if len(self._storage.scan(f"cache/{hex_of(group)}")) > 1:
            results, segments = self._read(group)
            for name in segments - {self.add(group, results | dict(fresh))}:
                self._storage.delete(name)

    def _read(self, group: str) -> tuple[dict[str, Built | Failed], set[str]]:
        folder = f"cache/{hex_of(group)}"
        results: dict[str, Built | Failed] = {}
        segments: set[str] = set()
        tried: set[str] = set()
        # A segment vanishes when a build beside us merges it, and then the merged one is there to list.
        while names := set(self._storage.scan(folder)) - tried:
            tried |= names
            for name in sorted(names):
                data = self._storage.read(f"{folder}/{name}")
                if (own := segment_results(name, data)) is not None:
                    results |= own
                    segments.add(f"{folder}/{name}")
        return results, segments


def by_group(results: Results) -> dict[str, dict[str, Built | Failed]]:
    groups: dict[str, dict[str, Built | Failed]] = {}
    for (group, job), result in results.items():
        groups.setdefault(group, {})[job] = result
    return groups


def segment_results(name: str, data: bytes | None) -> dict[str, Built | Failed] | None:
    """None for a segment of a later format, which is not ours to merge or remove."""
    try:
        if data and name.endswith(hex_of(digest_of(data))):
            return decode(decompress(data, name), _Segment, name, RELEASE_FORMAT).results
    except NewerFormatError:
        return None
    except DamagedStoreError:
        pass
    return {}
