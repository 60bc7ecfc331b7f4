"""Writing a release: its objects and shards, then its layout, then its root. The caller moves refs last."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from build_farm.model.encoding import digest_of
from build_farm.model.errors import StoreError
from build_farm.model.release import FORMAT, RELEASE_FORMAT, Root, Shard, ShardRef
from build_farm.model.targets import Target
from build_farm.model.variants import Toolchain
from build_farm.store.backends.base import Storage
from build_farm.store.claims import Claim
from build_farm.store.documents import decode, decode_if_sound, encode
from build_farm.store.objects import Objects
from build_farm.store.pack_transfer import consolidated
from build_farm.store.releases import Layout, Notes, document_names, layout_name, notes_name, root_name, signatures_name
from build_farm.store.trust import Signature, add_signatures


class VanishedError(StoreError):
    """A pack that a release was to reuse is gone."""


def publish(
    objects: Objects,
    *,
    name: str,
    toolchains: Iterable[Toolchain],
    targets: Iterable[Target],
    shards: Sequence[Shard],
    messages: Mapping[str, str],
    threads: int,
) -> str:
    """Store a release whose code objects are all staged or packed, and return its digest."""
    ordered = tuple(sorted(set(targets), key=lambda target: target.name))
    refs: list[ShardRef] = []
    packs = {}
    for target in ordered:
        own = [(shard, encode(shard)) for shard in shards if shard.target == target.name]
        indexed = sorted(((_ref(shard, data), shard, data) for shard, data in own), key=lambda item: item[0])
        refs += [ref for ref, _, _ in indexed]
        code = list(dict.fromkeys(v.built.digest for _, shard, _ in indexed for v in shard.variants))
        packed = objects.locate({*code, *(ref.digest for ref, _, _ in indexed)})
        # A shard has a frame to itself, so that reading it decompresses no code.
        groups: list[Iterable[bytes]] = [[data] for ref, _, data in indexed if ref.digest not in packed]
        groups.append(objects.read(digest) for digest in code if digest not in packed)
        packs[target.name] = consolidated(objects, packed | objects.pack(groups, threads))
        objects.unstage(code)
    root = encode(Root(RELEASE_FORMAT, name, tuple(sorted(set(toolchains))), ordered, tuple(refs)))
    commit(objects, root, packs, messages)
    return digest_of(root)


def commit(
    objects: Objects,
    root: bytes,
    packs: Mapping[str, Collection[str]],
    messages: Mapping[str, str],
    signatures: Sequence[Signature] = (),
) -> Collection[str]:
    """Make a release of packs that are in the store. Returns all its targets that the store now holds."""
    storage, digest = objects.storage, digest_of(root)
    secure(storage, objects.claim, digest, packs)
    layout = {target: tuple(sorted(names)) for target, names in packs.items()}
    known = {target.name for target in decode(root, Root, root_name(digest)).targets}
    held = layout

    def merged(data: bytes | None) -> bytes:
        nonlocal held
        old = decode_if_sound(data, Layout, layout_name(digest))
        # Listed after the layout was read, since another push may have just added a target.
        present = storage.scan("packs").keys() if old and old.packs.keys() - layout.keys() else set()
        others = {t: names for t, names in (old.packs if old else {}).items() if t in known and present >= set(names)}
        held = others | layout
        return encode(Layout(FORMAT, held))

    if messages:
        storage.update(notes_name(digest), lambda _: encode(Notes(FORMAT, dict(messages))))
    if signatures or storage.read(signatures_name(digest)) is not None:
        add_signatures(storage, digest, signatures)
    storage.update(layout_name(digest), merged)
    storage.update(root_name(digest), lambda _: root)
    return held.keys()


def secure(storage: Storage, claim: Claim, digest: str, packs: Mapping[str, Collection[str]]) -> None:
    """Claim a release's files, and then check that its packs are still there."""
    names = {name for own in packs.values() for name in own}
    claim.keep([*document_names(digest), *(f"packs/{name}" for name in names)])
    if gone := names - storage.scan("packs").keys():
        raise VanishedError(f"packs/{min(gone)} is gone from {storage.location}. Push, fetch or build {digest} again.")


def _ref(shard: Shard, data: bytes) -> ShardRef:
    kernel = shard.kernel
    origins = [*(o for variant in shard.variants for o in variant.origins), *(item.origin for item in shard.dropped)]
    entries = tuple(sorted({origin.entry for origin in origins}))
    return ShardRef(
        shard.target, kernel.name, kernel.module, kernel.source, digest_of(data), entries, len(shard.variants)
    )
