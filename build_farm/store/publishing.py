"""Writing a release: its objects and shards, then its layout, then its root. The caller moves refs last."""

from collections.abc import Iterable, Mapping, Sequence

from build_farm.model.encoding import canonical, digest_of
from build_farm.model.release import FORMAT, Root, Shard, ShardRef
from build_farm.model.targets import Target
from build_farm.model.variants import Toolchain
from build_farm.store.objects import Objects
from build_farm.store.releases import Layout, Notes, layout_name, notes_name, root_name
from build_farm.store.storage import Storage


def publish(
    storage: Storage,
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
        own = [(shard, canonical(shard).encode()) for shard in shards if shard.target == target.name]
        indexed = sorted(((_ref(shard, data), shard, data) for shard, data in own), key=lambda item: item[0])
        refs += [ref for ref, _, _ in indexed]
        code = list(dict.fromkeys(v.built.digest for _, shard, _ in indexed for v in shard.variants))
        packed = objects.locate([*code, *(ref.digest for ref, _, _ in indexed)])
        # A shard has a frame to itself, so that reading it decompresses no code.
        groups: list[Iterable[bytes]] = [[data] for ref, _, data in indexed if ref.digest not in packed]
        groups.append(objects.read(digest) for digest in code if digest not in packed)
        packs[target.name] = tuple(sorted({*packed.values(), *objects.pack(groups, threads)}))
        objects.unstage(code)

    root = canonical(Root(FORMAT, name, tuple(sorted(set(toolchains))), ordered, tuple(refs))).encode()
    digest = digest_of(root)
    layout = canonical(Layout(FORMAT, packs)).encode()
    notes = [(notes_name(digest), canonical(Notes(FORMAT, dict(messages))).encode())] if messages else []
    for file, data in (*notes, (layout_name(digest), layout), (root_name(digest), root)):
        if storage.read(file) != data:
            storage.write(file, data)
    return digest


def _ref(shard: Shard, data: bytes) -> ShardRef:
    kernel = shard.kernel
    origins = [*(o for variant in shard.variants for o in variant.origins), *(item.origin for item in shard.dropped)]
    entries = tuple(sorted({origin.entry for origin in origins}))
    return ShardRef(
        shard.target, kernel.name, kernel.module, kernel.source, digest_of(data), entries, len(shard.variants)
    )
