"""Which blobs a store's packs hold, and which its releases need. Neither ever changes, so each is read once."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache

from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.store.backends.parallel import for_each
from build_farm.store.backends.remote import Part, Remote
from build_farm.store.pack_format import Pack, Place
from build_farm.store.releases import StoredRelease, blobs_of_shard


class Inventory:
    def __init__(self, store: Remote) -> None:
        self.store = store
        self.places = cache(self._places)
        self.is_intact = cache(self._is_intact)
        # The blobs that each shard names, in its order.
        self.code: dict[str, list[str]] = {}
        self._shards: dict[tuple[str, frozenset[str]], dict[str, list[str]] | None] = {}

    def shards(self, digest: str, targets: frozenset[str]) -> dict[str, list[str]] | None:
        """List the shards of these targets of a release, and add them to `code`. None if it cannot be read."""
        if (digest, targets) not in self._shards:
            self._shards[digest, targets] = None
            with suppress(DamagedStoreError, NewerFormatError):
                if root := self.store.get_release(digest, Part.ROOT):
                    release = StoredRelease(self.store, digest, root, None, None)
                    self._shards[digest, targets] = self._read_shards(release, targets)
        return self._shards[digest, targets]

    def blobs(self, shards: Collection[str]) -> set[str]:
        """Return these shards, and all that they name."""
        return set(shards).union(*(self.code[shard] for shard in shards))

    def _read_shards(self, release: StoredRelease, targets: frozenset[str]) -> dict[str, list[str]]:
        refs = [ref for ref in release.root.shards if ref.target in targets]
        new = [ref for ref in refs if ref.digest not in self.code]
        code = for_each(self.store, lambda ref: blobs_of_shard(ref.digest, release.blob(ref.digest, ref.target)), new)
        self.code.update(zip((ref.digest for ref in new), code, strict=True))
        return {target: [ref.digest for ref in refs if ref.target == target] for target in targets}

    def _places(self, name: str) -> dict[str, Place]:
        with suppress(DamagedStoreError, NewerFormatError):
            return Pack(name, self.store).places()
        return {}

    def _is_intact(self, name: str) -> bool:
        with suppress(DamagedStoreError, NewerFormatError):
            return (pack := Pack(name, self.store)).file.checksum == name or pack.is_intact()
        return False
