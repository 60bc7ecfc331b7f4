"""Reading one release from a store. Every byte is checked against the digest that led to it."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from build_farm.model.encoding import digest_of, hex_of, is_digest
from build_farm.model.errors import DamagedStoreError, NewerFormatError
from build_farm.model.release import Root, Shard, ShardRef
from build_farm.store.backends.base import OpenFile, Storage, UnlistableError
from build_farm.store.documents import REPAIR, damaged, decode
from build_farm.store.packs import Pack, open_pack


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


def signatures_name(digest: str) -> str:
    return f"signatures/{hex_of(digest)}.json"


def document_names(digest: str) -> list[str]:
    return [root_name(digest), layout_name(digest), notes_name(digest), signatures_name(digest)]


def pack_names(storage: Storage) -> list[str]:
    return [name for name in storage.scan("packs") if is_digest(f"sha256:{name}")]


def parse_layout(digest: str, data: bytes | None) -> dict[str, tuple[str, ...]]:
    if data is None:
        raise damaged(layout_name(digest), "it is missing")
    layout = decode(data, Layout, layout_name(digest)).packs
    if not all(is_digest(f"sha256:{name}") for names in layout.values() for name in names):
        raise damaged(layout_name(digest), "it lists a name that is no pack's")
    if not layout:
        raise damaged(layout_name(digest), "it lists no target")
    return layout


class StoredRelease:
    def __init__(self, storage: Storage, digest: str, root: bytes, signed_by: str | None) -> None:
        self.digest = digest
        self.signed_by = signed_by
        self.storage = storage
        self.location = storage.location
        self.root_bytes = root
        self._packs: dict[str, Pack | DamagedStoreError] = {}
        self._files: dict[str, OpenFile | None] = {}
        if digest_of(root) != digest:
            # A later format may be told apart even so, and that is the more useful thing to hear.
            decode(root, Root, root_name(digest))
            raise damaged(root_name(digest), f"its bytes do not match {digest}")
        self.root = decode(root, Root, root_name(digest))
        self.layout = parse_layout(digest, storage.read(layout_name(digest)))
        if not self.layout.keys() <= {target.name for target in self.root.targets}:
            raise damaged(layout_name(digest), "it lists a target that the release lacks")

    def hold(self) -> None:
        """Open every file of the release now, so that it stays readable if `gc` removes it."""
        if not self.storage.remote:
            packs = (f"packs/{name}" for names in self.layout.values() for name in names)
            self._files = {name: self.storage.open(name) for name in {notes_name(self.digest), *packs}}

    def messages(self) -> dict[str, str]:
        name = notes_name(self.digest)
        data = file.read(0, file.size) if (file := self._files.get(name)) else self.storage.read(name)
        return decode(data, Notes, name).messages if data else {}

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
        with suppress(UnlistableError):
            for name in pack_names(self.storage):
                with suppress(NewerFormatError):
                    yield open_pack(name, self.storage.open(f"packs/{name}")), False

    def _pack(self, name: str) -> Pack | DamagedStoreError:
        if not isinstance(self._packs.get(name), Pack):
            file = self._files.pop(f"packs/{name}", None) or self.storage.open(f"packs/{name}")
            self._packs[name] = open_pack(name, file)
        return self._packs[name]
