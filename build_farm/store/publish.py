"""A build's output: code objects are staged as they arrive, then packed and published as a release."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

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
from build_farm.store.documents import damaged, decode, decompress, encode
from build_farm.store.pack_copier import merge_small_packs
from build_farm.store.pack_writer import PackWriter
from build_farm.store.releases import blobs_of_shard, write_release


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
        known = [name for name, pack in self._packs.items() if self._verified.get(name) and digest in pack.places()]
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

    def shards(self) -> tuple[ShardRef, ...]:
        return decode(self.root, Root, self.digest).shards

    def write(self, objects: Objects) -> "Published":
        """Write those that are missing or damaged. The packs must be there."""
        write_release(objects.store, objects.claim, self.root, self.packs, self.messages)
        return self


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
    reused: Collection[ShardRef] = (),
) -> Published:
    """Store a release whose code objects are all staged or packed. No ref is moved.

    Beside `shards` it has the `reused` ones, which are in packs that `objects` has claimed.
    """
    ordered = tuple(sorted({target.stored() for target in targets}, key=lambda target: target.name))
    refs: list[ShardRef] = []
    packs = {}
    for target in ordered:
        indexed = sorted((_index(shard) for shard in shards if shard.target == target.name), key=lambda item: item[0])
        kept = [ref for ref in reused if ref.target == target.name]
        refs += (its_refs := sorted([*kept, *(ref for ref, _, _ in indexed)]))
        kept_code = [blob for ref in kept for blob in blobs_of_shard(ref.digest, objects.read(ref.digest))]
        code = list(dict.fromkeys(d for _, shard, _ in indexed for v in shard.variants for d in v.built.blobs))
        packed = objects.locate({*code, *kept_code, *(ref.digest for ref in its_refs)})
        # A shard has a frame to itself, so that reading it decompresses no code.
        groups: list[Iterable[bytes]] = [[data] for ref, _, data in indexed if ref.digest not in packed]
        groups.append(objects.read(digest) for digest in code if digest not in packed)
        packs[target.name] = merge_small_packs(objects, packed | objects.pack(groups, threads))
        objects.unstage(code)
    compilers = tuple(sorted(set(toolchains)))
    root = encode(Root(RELEASE_FORMAT, name, compilers, ordered, tuple(refs), IDENTITY, dict(libraries)))
    return Published(root, packs, dict(messages)).write(objects)


def _index(shard: Shard) -> tuple[ShardRef, Shard, bytes]:
    """Return the shard's entry in the root, the shard, and its bytes."""
    kernel, data = shard.kernel, encode(shard)
    origins = [*(o for variant in shard.variants for o in variant.origins), *(item.origin for item in shard.dropped)]
    entries, count = tuple(sorted({origin.entry for origin in origins})), len(shard.variants)
    host_code = shard.variants[0].built.host_code if count else ""
    ref = ShardRef(shard.target, kernel.name, kernel.module, kernel.source, digest_of(data), entries, count, host_code)
    return ref, shard, data
