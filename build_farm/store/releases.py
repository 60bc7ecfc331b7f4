"""Reading and writing one release. Every byte that is read is checked against the digest that led to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import TypeVar

from msgspec import Struct

from build_farm.model.encoding import digest_of, is_digest
from build_farm.model.errors import DamagedStoreError, NewerFormatError, StoreError
from build_farm.model.release import FORMAT, RELEASE_FORMAT, Contents, Root, Shard, ShardRef
from build_farm.store.backends.base import Change
from build_farm.store.backends.remote import Part, Remote
from build_farm.store.claims import Claim
from build_farm.store.documents import REPAIR, Versioned, damaged, decode, decode_if_valid, encode
from build_farm.store.pack_format import Pack
from build_farm.store.refs.document import Move
from build_farm.store.trust import Signature, adding_signatures

T = TypeVar("T")
# The packs of each target.
Layout = dict[str, tuple[str, ...]]


class MissingPackError(StoreError):
    """A pack that a release was about to reuse is gone."""


class _Layout(Versioned, frozen=True):
    """Which targets of a release a store holds, and in which packs."""

    packs: Layout


class _Notes(Versioned, frozen=True):
    """The build's message for each dropped variant, by its id."""

    messages: dict[str, str]


class _File(Struct, frozen=True):
    digest: str


class _Launch(Struct, frozen=True):
    files: tuple[_File, ...] = ()


class _Built(Struct, frozen=True):
    digest: str
    launch: _Launch = _Launch()


class _Variant(Struct, frozen=True):
    built: _Built


class _Shard(Struct, frozen=True):
    """The part of a shard that names its code objects. It is the same in every format."""

    variants: list[_Variant]


class StoredRelease:
    def __init__(self, store: Remote, digest: str, root: bytes, signed_by: str | None, move: Move | None) -> None:
        self.digest = digest
        self.signed_by = signed_by
        # The signed move of the ref by which it was opened.
        self.move = move
        self.store = store
        self.location = store.location
        self.root_bytes = root
        self._packs: dict[str, Pack] = {}
        if digest_of(root) != digest:
            if not signed_by:  # If it is of a newer format, that is the more useful error.
                decode(root, Root, Part.ROOT.path(digest))
            raise damaged(Part.ROOT.path(digest), f"its bytes do not match {digest}")
        self.root = decode(root, Root, Part.ROOT.path(digest))
        self.layout = parse_layout(digest, store.get_release(digest, Part.LAYOUT))
        if not self.layout.keys() <= {target.name for target in self.root.targets}:
            raise damaged(Part.LAYOUT.path(digest), "it lists a target that the release lacks")

    def hold(self) -> None:
        """Open every file of a local release now, so that it stays readable if `gc` removes it."""
        if not self.store.remote:
            _ = self._notes
            for name in chain(*self.layout.values()):
                with suppress(NewerFormatError, DamagedStoreError):  # Raised again if the pack is needed.
                    self._pack(name)

    def messages(self) -> dict[str, str]:
        return decode(self._notes, _Notes, Part.NOTES.path(self.digest)).messages if self._notes else {}

    def held(self) -> list[ShardRef]:
        """List the shards of the targets that this store holds."""
        return [shard for shard in self.root.shards if shard.target in self.layout]

    def contents(self) -> Contents:
        """Read every shard that this store holds."""
        return Contents(self.digest, self.root, tuple(map(self.shard, self.held())))

    def shard(self, ref: ShardRef) -> Shard:
        return decode(self.blob(ref.digest, ref.target), Shard, f"the shard {ref.digest}")

    def blob(self, digest: str, target: str) -> bytes:
        return self.retrying(lambda: self._read_blob(digest, target))

    def retrying(self, read: Callable[[], T]) -> T:
        """Call a function that uses the layout, and again if it fails because `gc` has repacked the release."""
        while True:
            layout = self.layout
            try:
                return read()
            except StoreError:
                with suppress(StoreError):
                    latest = parse_layout(self.digest, self.store.get_release(self.digest, Part.LAYOUT))
                    self.layout = {target: latest.get(target, names) for target, names in layout.items()}
                if self.layout == layout:
                    raise

    def _read_blob(self, digest: str, target: str) -> bytes:
        if not is_digest(digest):
            raise damaged(f"the release {self.digest}", f"it holds the invalid digest {digest!r}")
        errors = []
        for name in self.layout.get(target, ()):
            try:
                if (blob := self._pack(name).read(digest)) is not None:
                    return blob
            except DamagedStoreError as error:
                errors.append(str(error))
        # Another build may have packed an intact copy since the layout was written.
        for name in chain(*self.store.known_packs()):
            with suppress(NewerFormatError, DamagedStoreError):
                if (blob := Pack(name, self.store).read(digest)) is not None:
                    return blob
        why = errors[0] if errors else f"no pack lists it, so one is damaged or missing. {REPAIR}"
        raise DamagedStoreError(why if digest in why else f"{digest} cannot be read: {why}")

    @cached_property
    def _notes(self) -> bytes | None:
        return self.store.get_release(self.digest, Part.NOTES)

    def _pack(self, name: str) -> Pack:
        if name not in self._packs:
            self._packs[name] = Pack(name, self.store)
        return self._packs[name]


def blobs_of_shard(digest: str, data: bytes) -> list[str]:
    """List every blob that a shard names. Transfers copy only these, and `gc` keeps only these."""
    built = (variant.built for variant in decode(data, _Shard, f"the shard {digest}", RELEASE_FORMAT).variants)
    return [blob for item in built for blob in (item.digest, *(file.digest for file in item.launch.files))]


def encode_layout(layout: Layout) -> bytes:
    return encode(_Layout(FORMAT, layout))


def parse_layout(digest: str, data: bytes | None) -> Layout:
    what = Part.LAYOUT.path(digest)
    if data is None:
        raise damaged(what, "it is missing")
    layout = decode(data, _Layout, what).packs
    if not all(is_digest(f"sha256:{name}") for name in chain(*layout.values())):
        raise damaged(what, "it lists an invalid pack name")
    if not layout:
        raise damaged(what, "it lists no target")
    return layout


def write_release(
    store: Remote,
    claim: Claim,
    root: bytes,
    packs: Mapping[str, Collection[str]],
    messages: Mapping[str, str],
    signatures: Sequence[Signature] = (),
) -> Collection[str]:
    """Write the documents of a release whose packs are in the store. Return all its targets that the store holds."""
    digest = digest_of(root)
    claim_release(store, claim, digest, packs)
    held = layout = {target: tuple(sorted(names)) for target, names in packs.items()}
    other_targets = {target.name for target in decode(root, Root, Part.ROOT.path(digest)).targets} - layout.keys()

    def merge_layouts(data: bytes | None) -> bytes:
        nonlocal held
        old = decode_if_valid(data, _Layout, Part.LAYOUT.path(digest))
        others = {target: names for target, names in old.packs.items() if target in other_targets} if old else {}
        # Tested after the layout was read, since another push may have just added a target.
        present = store.has_packs(set(chain(*others.values())))
        held = {target: names for target, names in others.items() if present >= set(names)} | layout
        return encode_layout(held)

    changes: dict[Part, Change] = {}
    if messages:
        changes[Part.NOTES] = lambda _: encode(_Notes(FORMAT, dict(messages)))
    if signatures or store.get_release(digest, Part.SIGNATURES) is not None:
        changes[Part.SIGNATURES] = adding_signatures(digest, signatures)
    # The root comes last, since the release exists once it does.
    store.put_release(digest, changes | {Part.LAYOUT: merge_layouts, Part.ROOT: lambda _: root})
    return held.keys()


def replace_layout(store: Remote, digest: str, old: Layout, new: Layout) -> None:
    """Give a claimed release other packs, for each target whose packs are still those of `old`."""

    def change(data: bytes | None) -> bytes:
        if data is None:
            raise MissingPackError(f"{digest} is gone from {store.location}.")
        current = parse_layout(digest, data)
        return encode_layout(current | {name: new[name] for name in old if current.get(name) == old[name]})

    store.put_release(digest, {Part.LAYOUT: change})


def claim_release(store: Remote, claim: Claim, digest: str, packs: Mapping[str, Collection[str]]) -> None:
    """Claim a release's files, and then check that its packs still exist."""
    names = set(chain(*packs.values()))
    claim.keep([*(part.path(digest) for part in Part), *(f"packs/{name}" for name in names)])
    if gone := names - store.has_packs(names):
        raise MissingPackError(f"packs/{min(gone)} is gone from {store.location}. Push, fetch or build {digest} again.")
