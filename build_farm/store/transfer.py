"""Copying a release from one store to another: what `push`, `fetch` and `bundle` all do."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec import Struct

from build_farm.model.encoding import is_digest
from build_farm.model.errors import DamagedStoreError, UsageError, did_you_mean, listing
from build_farm.model.release import Ref, ShardRef
from build_farm.model.results import Transfer, TransferProgress
from build_farm.store.backends.base import Storage
from build_farm.store.claims import Claim
from build_farm.store.documents import decode
from build_farm.store.objects import Objects
from build_farm.store.pack_transfer import Haul, Hauled, consolidated
from build_farm.store.publish import VanishedError, commit
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Store
from build_farm.store.trust import Signature, read_signatures


class _Built(Struct, frozen=True):
    digest: str


class _Variant(Struct, frozen=True):
    built: _Built


class _Shard(Struct, frozen=True):
    """As little of a shard as tells its code objects."""

    variants: list[_Variant]


def copy(
    release: StoredRelease,
    to: Storage,
    *,
    refs: Sequence[Ref] = (),
    targets: Collection[str] = (),
    outward: bool = False,
    guarded: bool = False,
    signatures: Sequence[Signature] = (),
    progress: TransferProgress | None = None,
) -> Transfer:
    """Copy what `to` lacks of the release, and then point `refs` at it.

    `targets` defaults to all that the source holds. `outward` says that others will fetch from `to`, and
    `guarded` that they need all targets.
    """
    chosen = _chosen(release, targets)
    signed = (*read_signatures(release.storage, release.digest), *signatures)
    with Claim(to) as claim:

        def attempt() -> tuple[Collection[str], set[str], Hauled]:
            objects = Objects(to, claim)
            packs, code, hauled = _carry(release, chosen, objects, outward, progress)
            return commit(objects, release.root_bytes, packs, release.messages(), signed), code, hauled

        try:
            held, code, hauled = attempt()
        except VanishedError:  # Not by our `gc`, which heeds the claim, but by a lifecycle rule or by hand.
            held, code, hauled = attempt()
        lacking = [target.name for target in release.root.targets if target.name not in held]
        if guarded and refs and lacking and not targets:
            raise UsageError(
                f"{refs[0]} was not moved: neither {release.location} nor {to.location} has this release for "
                f"{listing(lacking)}. Fetch those first, or name the targets to push with --target."
            )
        # What production follows must not move to a part of a release.
        refs = [ref for ref in refs if ref.tag or not (guarded and lacking)]
        for ref in refs:
            Store(to).move(ref, release.digest)
    moved = len(code.intersection(hauled.placed))
    return Transfer(
        release=release.digest,
        ref=str(refs[0]) if refs else None,
        source=release.location,
        destination=to.location,
        targets=tuple(chosen),
        lacking=tuple(lacking),
        moved=moved,
        reused=len(code) - moved,
        bytes=hauled.bytes,
        signed_by=release.signed_by,
    )


def _chosen(release: StoredRelease, targets: Collection[str]) -> list[str]:
    built = [target.name for target in release.root.targets]
    for target in targets:
        if target not in built:
            remedy = did_you_mean(target, built, "add it to the manifest's targets.")
            raise UsageError(f"`{release.root.name}` was built for {listing(built)}, not for {target}; {remedy}")
        if target not in release.layout:
            raise UsageError(
                f"{release.location} holds `{release.root.name}` only for {listing(release.layout)}, not for "
                f"{target}. Name a store that has it."
            )
    return sorted(set(targets or release.layout))


def _carry(
    release: StoredRelease, targets: Sequence[str], objects: Objects, outward: bool, progress: TransferProgress | None
) -> tuple[dict[str, set[str]], set[str], Hauled]:
    """The packs of each target at the destination, the release's code objects, and what had to be moved."""
    names = {name for target in targets for name in release.layout[target]}
    there = objects.storage.scan("packs").keys()
    haul = Haul(release.storage, names - there, names & there, trim=outward)
    shards = [shard for shard in release.root.shards if shard.target in targets]
    code = _code_objects(release, shards, haul, objects)
    blobs = {target: set[str]() for target in targets}
    for shard in shards:
        blobs[shard.target].update([shard.digest], code[shard.digest])
    wanted = set[str]().union(*blobs.values())
    placed = objects.locate(wanted)
    hauled = haul.carry(wanted - placed.keys(), objects, progress)
    placed |= hauled.placed
    _check_whole(release, haul, wanted - placed.keys())
    packs = {target: consolidated(objects, {digest: placed[digest] for digest in own}) for target, own in blobs.items()}
    return packs, wanted - code.keys(), hauled


def _code_objects(
    release: StoredRelease, shards: Sequence[ShardRef], haul: Haul, objects: Objects
) -> dict[str, list[str]]:
    """Those of each shard. A shard is read from whichever side is on this machine."""

    def listed(digest: str, data: bytes | None) -> list[str]:
        return [variant.built.digest for variant in decode(data or b"", _Shard, f"the shard {digest}").variants]

    digests = {shard.digest for shard in shards}
    here = objects.locate(digests) if release.storage.remote and not objects.storage.remote else {}
    code = {}
    for digest, name in here.items():
        with suppress(DamagedStoreError):
            code[digest] = listed(digest, objects.opened(name).read(digest))
    try:
        code |= {digest: listed(digest, data) for digest, data in haul.read(digests - code.keys())}
    except DamagedStoreError as error:
        haul.troubles.insert(0, error)
    _check_whole(release, haul, digests - code.keys())
    return code


def _check_whole(release: StoredRelease, haul: Haul, missing: Collection[str]) -> None:
    if missing:
        first = min(missing)
        why = haul.troubles[0] if haul.troubles else f"no pack of it lists {first if is_digest(first) else 'a blob'}."
        raise DamagedStoreError(f"{release.location} cannot supply {release.digest}, and no ref was moved: {why}")
