"""A build's output: code objects are staged as they arrive, then packed and published as a release."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from types import MappingProxyType

import zstandard
from msgspec import Struct

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.errors import DamagedStoreError
from build_farm.model.release import IDENTITY, RELEASE_FORMAT, Root, Shard, ShardRef
from build_farm.model.targets import Target
from build_farm.model.variants import Toolchain
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.claims import Claim
from build_farm.store.documents import damaged, decompress, encode
from build_farm.store.pack_copier import merge_packs, packs_to_merge
from build_farm.store.pack_writer import PackWriter
from build_farm.store.releases import blobs_of_shard, write_release

# The packs that hold each shard and its code objects.
ShardPacks = Mapping[ShardRef, frozenset[str]]


class Objects(PackWriter):
    """The code objects of the store that a build works in, whether staged or packed."""

    def __init__(self, storage: Storage, claim: Claim) -> None:
        super().__init__(FileRemote(storage), claim)
        self.storage = storage

    def stage(self, code: bytes) -> None:
        self.storage.write(f"staged/{hex_of(digest_of(code))}", zstandard.compress(code), durable=False)

    def unstage(self, digests: Iterable[str]) -> None:
        for name in set(self.storage.scan("staged")).intersection(map(hex_of, digests)):
            self.storage.delete(f"staged/{name}")

    def intact(self, digests: Collection[str]) -> set[str]:
        """Return those of `digests` that are present and intact."""
        # Staged ones first: a concurrent build packs them before it deletes them.
        names = self.storage.scan("staged")
        staged = {digest for digest in digests if hex_of(digest) in names and self._staged(digest) is not None}
        return staged | self.locate(set(digests) - staged).keys()

    def read(self, digest: str) -> bytes:
        if (code := self._staged(digest)) is not None:
            return code
        # A concurrent build has packed it, most likely with its neighbours, so try the open packs first.
        known = [name for name, pack in self._packs.items() if self._verified.get(name) and pack.find([digest])]
        for name in known or self.locate([digest]).values():
            if (code := self.opened(name).read(digest)) is not None:
                return code
        raise damaged(digest, "it went missing during the build")

    def _staged(self, digest: str) -> bytes | None:
        file = self.storage.open(f"staged/{hex_of(digest)}")
        with suppress(DamagedStoreError):
            if file and digest_of(code := decompress(file.read(0, file.size), digest)) == digest:
                return code
        return None


class Published(Struct, frozen=True):
    """The documents of a release."""

    root: bytes
    packs: dict[str, set[str]]
    messages: dict[str, str]

    @property
    def digest(self) -> str:
        return digest_of(self.root)

    def write(self, objects: Objects) -> None:
        """Write those that are missing or damaged. The packs must be there."""
        write_release(objects.store, objects.claim, self.root, self.packs, self.messages)


def publish(
    objects: Objects,
    *,
    name: str,
    toolchains: Iterable[Toolchain],
    targets: Iterable[Target],
    shards: Sequence[Shard],
    messages: Mapping[str, str],
    threads: int,
    libraries: Mapping[str, str] = {},
    reused: ShardPacks = MappingProxyType({}),
) -> tuple[Published, ShardPacks]:
    """Store a release whose code objects are all staged or packed. No ref is moved.

    Beside `shards` it has the `reused` ones, which are in packs that `objects` has claimed.
    """
    ordered = tuple(sorted({target.stored() for target in targets}, key=lambda target: target.name))
    packs: dict[ShardRef, frozenset[str]] = {}
    for target in ordered:
        kept = {ref: names for ref, names in reused.items() if ref.target == target.name}
        packs |= _pack(objects, [shard for shard in shards if shard.target == target.name], kept, threads)
    compilers, refs = tuple(sorted(set(toolchains))), tuple(sorted(packs))
    root = encode(Root(RELEASE_FORMAT, name, compilers, ordered, refs, IDENTITY, dict(libraries)))
    layout = {t.name: set[str]().union(*(packs[ref] for ref in refs if ref.target == t.name)) for t in ordered}
    published = Published(root, layout, dict(messages))
    published.write(objects)
    return published, packs


def _pack(objects: Objects, shards: Sequence[Shard], reused: ShardPacks, threads: int) -> ShardPacks:
    """Pack what the store lacks of one target's shards, and return the packs of these and of the `reused` ones."""
    indexed = sorted(map(_index, shards), key=lambda item: item[0])
    blobs = {ref: [blob for variant in shard.variants for blob in variant.built.blobs] for ref, shard, _ in indexed}
    code = dict.fromkeys(chain(*blobs.values()))
    placed = objects.locate({*code, *(ref.digest for ref in blobs)})
    # A shard has a frame to itself, so that reading it decompresses no code.
    groups: list[Iterable[bytes]] = [[data] for ref, _, data in indexed if ref.digest not in placed]
    groups.append(objects.read(digest) for digest in code if digest not in placed)
    placed |= objects.pack(groups, threads)
    objects.unstage(code)
    merged = packs_to_merge(objects, set(placed.values()).union(*reused.values()))
    # A reused shard is read only if some of its blobs move.
    for ref in (ref for ref, names in reused.items() if not names.isdisjoint(merged)):
        blobs[ref] = blobs_of_shard(ref.digest, objects.read(ref.digest))
        for name in sorted(reused[ref]):
            for digest in objects.opened(name).find([ref.digest, *blobs[ref]]):
                placed.setdefault(digest, name)
    placed |= merge_packs(objects, merged, placed)
    return {**reused, **{ref: frozenset(placed[digest] for digest in (ref.digest, *blobs[ref])) for ref in blobs}}


def _index(shard: Shard) -> tuple[ShardRef, Shard, bytes]:
    """Return the shard's entry in the root, the shard, and its bytes."""
    kernel, data = shard.kernel, encode(shard)
    origins = [*(o for variant in shard.variants for o in variant.origins), *(item.origin for item in shard.dropped)]
    entries, count = tuple(sorted({origin.entry for origin in origins})), len(shard.variants)
    host_code = shard.variants[0].built.host_code if count else ""
    ref = ShardRef(shard.target, kernel.name, kernel.module, kernel.source, digest_of(data), entries, count, host_code)
    return ref, shard, data
