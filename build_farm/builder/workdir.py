"""The folder in which a build works. For a remote store it is a temporary one, which is then pushed."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from build_farm.model.errors import Position, Problem
from build_farm.model.release import Ref
from build_farm.store.backends.base import Storage
from build_farm.store.backends.directory import Directory
from build_farm.store.backends.files import FileRemote
from build_farm.store.cache import Results, SharedCache
from build_farm.store.claims import Claim
from build_farm.store.publish import Objects
from build_farm.store.refs.moves import move_ref
from build_farm.store.store import Store
from build_farm.store.transfer import copy
from build_farm.workers.local_cache import cache_folder


class WorkDir:
    def __init__(self, store: Storage, objects: Objects, caches: Sequence[SharedCache]) -> None:
        self.objects = objects
        self.caches = caches
        # Logs are for the user to open, so they outlive a temporary folder.
        self.logs = Directory(cache_folder()) if store.remote else store
        # All that this build has compiled or found cached.
        self.results: Results = {}
        self._store = store

    def share(self, threads: int) -> None:
        for cache in self.caches:
            cache.push(self.results, threads)

    def check_kept(self) -> None:
        """Raise if the cache could not be pushed, for a build that produces nothing else."""
        if self._store.remote and self.caches[0].error:
            raise self.caches[0].error

    def deliver(self, digest: str, refs: Sequence[Ref]) -> None:
        """Move a release that was published in `objects` to the store, and point `refs` at it."""
        local = self.objects.store
        if self._store.remote:
            copy(Store(local).release(digest), FileRemote(self._store), refs, trim=True)
        else:
            for ref in refs:
                move_ref(local, ref, digest)

    def warnings(self) -> list[Problem]:
        cause, remedy = (
            "the build went on without the shared cache",
            "fix that, so that other machines can reuse its work",
        )
        failed = [(cache.location, cache.error) for cache in self.caches if cache.error]
        return [Problem.of("cache-unavailable", Position(at, 0), f"{cause}: {e}", remedy, cache=at) for at, e in failed]


@contextmanager
def open_workdir(store: Storage, cache: Storage | None, *, read_only: bool, threads: int) -> Iterator[WorkDir]:
    with ExitStack() as stack:
        local = FileRemote(store).create().storage
        if store.remote:
            local = Directory(stack.enter_context(tempfile.TemporaryDirectory(prefix="build-farm-")))
        objects = Objects(local, stack.enter_context(Claim(local)))
        caches = [SharedCache(store, objects, read_only=False)] if store.remote else []
        caches += [SharedCache(cache, objects, read_only=read_only)] if cache else []
        workdir = WorkDir(store, objects, caches)
        try:
            yield workdir
        except KeyboardInterrupt:
            if store.remote:  # Finished work would go with the folder.
                caches[0].push(workdir.results, threads)
            raise
