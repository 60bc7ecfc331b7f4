"""Reading one release from a store. Every byte is checked against the digest that led to it."""

from collections.abc import Iterator

from msgspec import Struct

from build_farm.model.encoding import digest_of, hex_of, is_digest
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.model.release import Root, Shard, ShardRef
from build_farm.store.documents import REPAIR, damaged, decode
from build_farm.store.packs import Pack, open_pack
from build_farm.store.storage import Storage


class Layout(Struct, frozen=True):
    """Which targets of a release a store holds, and in which packs. It is no part of the release's digest."""

    format: int
    packs: dict[str, tuple[str, ...]]


class Notes(Struct, frozen=True):
    """What the build said of each dropped variant, by its id. It is no part of the release's digest."""

    format: int
    messages: dict[str, str]


def notes_name(digest: str) -> str:
    return f"notes/{hex_of(digest)}.json"


def root_name(digest: str) -> str:
    return f"releases/{hex_of(digest)}.json"


def layout_name(digest: str) -> str:
    return f"layouts/{hex_of(digest)}.json"


def pack_names(storage: Storage) -> list[str]:
    return [name for name in storage.list("packs") if is_digest(f"sha256:{name}")]


class StoredRelease:
    def __init__(self, storage: Storage, digest: str, root: bytes) -> None:
        self.digest = digest
        self.location = storage.location
        self._storage = storage
        self._packs: dict[str, Pack | DamagedStoreError] = {}
        if digest_of(root) != digest:
            # A later format may be told apart even so, and that is the more useful thing to hear.
            decode(root, Root, root_name(digest))
            raise damaged(root_name(digest), f"its bytes do not match {digest}")
        self.root = decode(root, Root, root_name(digest))
        layout = storage.read(layout_name(digest))
        if layout is None:
            raise damaged(layout_name(digest), "it is missing")
        self.layout = decode(layout, Layout, layout_name(digest)).packs
        if not all(is_digest(f"sha256:{name}") for names in self.layout.values() for name in names):
            raise damaged(layout_name(digest), "it lists a name that is no pack's")
        if not self.layout.keys() <= {target.name for target in self.root.targets}:
            raise damaged(layout_name(digest), "it lists a target that the release lacks")

    def messages(self) -> dict[str, str]:
        data = self._storage.read(notes_name(self.digest))
        return decode(data, Notes, notes_name(self.digest)).messages if data else {}

    def held(self) -> list[ShardRef]:
        """The shards of the targets that this store holds."""
        return [shard for shard in self.root.shards if shard.target in self.layout]

    def shard(self, ref: ShardRef) -> Shard:
        return decode(self.blob(ref.digest, ref.target), Shard, f"the shard {ref.digest}")

    def blob(self, digest: str, target: str) -> bytes:
        if not is_digest(digest):
            raise damaged(f"the release {self.digest}", f"it names {digest!r}, which is no digest")
        trouble: list[Exception] = []
        for pack, listed in self._candidates(target):
            try:
                if isinstance(pack, DamagedStoreError):
                    trouble += [pack] if listed else []
                elif (blob := pack.read(digest)) is not None:
                    return blob
            except DamagedStoreError as error:
                trouble.append(error)
        why = str(trouble[0]) if trouble else f"no pack lists it, so one is damaged or missing. {REPAIR}"
        raise DamagedStoreError(why if digest in why else f"{digest} cannot be read: {why}")

    def _candidates(self, target: str) -> Iterator[tuple[Pack | DamagedStoreError, bool]]:
        listed = self.layout.get(target, ())
        for name in listed:
            yield self._pack(name), True
        # Another build may have packed a sound copy since the layout was written.
        for name in pack_names(self._storage):
            try:
                yield open_pack(name, self._storage.open(f"packs/{name}")), False
            except NewerFormatError:
                continue

    def _pack(self, name: str) -> Pack | DamagedStoreError:
        if not isinstance(self._packs.get(name), Pack):
            self._packs[name] = open_pack(name, self._storage.open(f"packs/{name}"))
        return self._packs[name]
