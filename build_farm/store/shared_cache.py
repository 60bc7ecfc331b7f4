"""A build cache that machines share: the `cache/` and `packs/` of another store."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from build_farm.model.errors import StoreError
from build_farm.model.variants import Built, Failed
from build_farm.store.backends.base import Storage
from build_farm.store.backends.readonly import ReadOnly
from build_farm.store.cache import Cache, Key, Results, by_group
from build_farm.store.claims import Claim
from build_farm.store.objects import Objects, likely_packs
from build_farm.store.pack_transfer import Haul
from build_farm.store.parallel import for_each
from build_farm.store.store import is_store, make_store

_PACKS_AT_ONCE = 64


class SharedCache:
    """No trouble with it stops a build: after the first, it is left alone."""

    def __init__(self, remote: Storage, local: Objects, *, read_only: bool) -> None:
        self.location = remote.location
        self.trouble: StoreError | None = None
        self._remote = remote
        self._local = local
        self._read_only = read_only or isinstance(remote, ReadOnly)
        # Code objects that its segments name, and its packs lack.
        self._lost: set[str] = set()
        self._seen: dict[str, dict[str, Built | Failed]] = {}

    def pull(self, jobs: Collection[Key]) -> Results:
        """The results that it has for these jobs. They and their code objects are now in the local store."""
        found: Results = {}
        if jobs and not self.trouble:
            with self._tolerant():
                found = self._pull(jobs)
        for group, own in by_group(found).items():
            Cache(self._local.storage).add(group, own)
        return found

    def push(self, results: Results, threads: int) -> None:
        """Give it those of `results` that it lacks. Their code objects are in the local store."""
        if results and not (self.trouble or self._read_only):
            with self._tolerant():
                self._push(results, threads)

    def _pull(self, jobs: Collection[Key]) -> Results:
        if not is_store(self._remote):
            return {}
        self._read({group for group, _ in jobs})
        hits = {(group, job): self._seen[group][job] for group, job in jobs if job in self._seen[group]}
        code = set(_code(hits.values()))
        here = self._local.sound(code)
        likely, others = likely_packs(self._remote, self._remote.scan("packs")) if code - here else ([], [])
        for names in (likely, *(others[at : at + _PACKS_AT_ONCE] for at in range(0, len(others), _PACKS_AT_ONCE))):
            if code - here:
                here |= Haul(self._remote, names).carry(code - here, self._local).placed.keys()
        self._lost |= code - here
        return {key: item for key, item in hits.items() if isinstance(item, Failed) or item.digest in here}

    def _push(self, results: Results, threads: int) -> None:
        def is_new(group: str, job: str, item: Built | Failed) -> bool:
            return self._seen[group].get(job) != item or (isinstance(item, Built) and item.digest in self._lost)

        def add(group: str) -> None:
            cache.add(group, groups[group])
            cache.merge(group, groups[group])

        make_store(self._remote)
        self._read({group for group, _ in results})
        cache, groups = Cache(self._remote), by_group({k: item for k, item in results.items() if is_new(*k, item)})
        if code := dict.fromkeys(digest for group in groups.values() for digest in _code(group.values())):
            with Claim(self._remote) as claim:
                remote = Objects(self._remote, claim)
                there = remote.locate(code, thorough=False)
                missing = [digest for digest in code if digest not in there]
                # Packed here and copied as they are, so that nothing is compressed twice.
                placed = self._local.locate(missing)
                placed |= self._local.pack([(self._local.read(d) for d in missing if d not in placed)], threads)
                Haul(self._local.storage, set(placed.values()), trim=True).carry(missing, remote)
        for_each(self._remote, add, groups)

    def _read(self, groups: Collection[str]) -> None:
        new = [group for group in groups if group not in self._seen]
        self._seen.update(zip(new, for_each(self._remote, Cache(self._remote).read, new), strict=True))

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.trouble = error


def _code(results: Collection[Built | Failed]) -> Iterator[str]:
    return (item.digest for item in results if isinstance(item, Built))
