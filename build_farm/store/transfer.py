"""Copying a release from one store to another: `push`, `fetch` and `bundle`."""

import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from msgspec import structs

from build_farm.model.encoding import is_digest
from build_farm.model.errors import DamagedStoreError, UsageError, listing
from build_farm.model.release import Ref, parse_ref
from build_farm.model.results import Transfer, TransferProgress
from build_farm.model.targets.products import target_hint
from build_farm.store.backends.bundle import write_bundle
from build_farm.store.backends.directory import os_errors
from build_farm.store.backends.registry import Location, open_remote
from build_farm.store.backends.remote import Remote
from build_farm.store.pack_copier import PackCopier, merge_packs, packs_to_merge
from build_farm.store.pack_writer import PackWriter
from build_farm.store.refs.moves import check_copy, copy_ref, move_ref
from build_farm.store.releases import MissingPackError, StoredRelease, blobs_of_shard, write_release
from build_farm.store.store import Store, open_existing, open_store
from build_farm.store.trust import Keys, Path, Signature, read_signatures, signing_key

# Chooses the targets to copy. An empty list means all that the source holds.
Select = Callable[[StoredRelease], Sequence[str]]
Progress = TransferProgress | None


def push(ref: str, to: Path, store: Location, select: Select, key: Path | None, progress: Progress) -> Transfer:
    remote = open_remote(_required(to, "--to"))
    if private := signing_key(key):
        from build_farm.store.signing import make_signature

        release = Store(open_existing(store)).release(ref)  # It need not be signed yet.
        signature = make_signature(release, private)
    else:
        release, signature = open_store(store).release(ref), None
    return copy(
        release,
        remote,
        _refs(ref),
        select(release),
        progress,
        trim=True,
        is_push=True,
        signature=signature,
        key=private,
    )


def fetch(
    ref: str, source: Path, store: Location, select: Select, trust: Keys, progress: Progress, require_signed_tags: bool
) -> Transfer:
    local = open_remote(store)
    release = open_store(_required(source, "--from"), trust, require_signed_tags).release(ref)
    return copy(release, local, _refs(ref), select(release), progress)


def bundle(ref: str, to: Path, store: Location, select: Select, progress: Progress) -> Transfer:
    release, path = open_store(store).release(ref), _required(to, "--to")
    if "://" in path or os.path.isdir(path):
        raise UsageError("--to names the file to write, such as serving.tar. To copy into a store, use `push`.")
    with os_errors("write", path):
        scratch = tempfile.TemporaryDirectory(prefix=".bundle-", dir=os.path.dirname(os.path.abspath(path)))
    with scratch as folder:
        transfer = copy(release, open_remote(folder), _refs(ref), select(release), progress, trim=True)
        write_bundle(folder, path)
    return structs.replace(transfer, destination=path)


def copy(
    release: StoredRelease,
    to: Remote,
    refs: Sequence[Ref],
    targets: Collection[str] = (),
    progress: Progress = None,
    *,
    trim: bool = False,
    is_push: bool = False,
    signature: Signature | None = None,
    key: str | None = None,
) -> Transfer:
    """Copy what `to` lacks of the release, add `signature` if given, and then point `refs` at it, with `key`.

    `targets` defaults to all that the source holds. `trim` is the `PackCopier`'s. A push never moves an untagged
    ref, which production follows, to a release that lacks a target.
    """
    chosen = check_targets(release, targets)
    signatures = [*read_signatures(release.store, release.digest), *([signature] if signature else [])]

    def attempt() -> tuple[Collection[str], set[str], PackCopier]:
        writer = PackWriter(to, claim)
        packs, code, copier = release.retrying(lambda: _copy_blobs(release, chosen, writer, related, trim, progress))
        return write_release(to, claim, release.root_bytes, packs, release.messages(), signatures), code, copier

    with to.create().claim() as claim:
        for ref in [] if key else refs:
            check_copy(release, to, ref)
        related = to.related_packs(release.root.name, refs)
        try:
            held, code, copier = attempt()
        except MissingPackError:  # Deleted by a lifecycle rule or by hand: `gc` respects the claim.
            held, code, copier = attempt()
        lacking = [target.name for target in release.root.targets if target.name not in held]
        if is_push and lacking:
            if refs and not targets:
                raise UsageError(
                    f"{refs[0]} was not moved: neither {release.location} nor {to.location} has this release for "
                    f"{listing(lacking)}. Fetch those first, or name the targets to push with --target."
                )
            refs = [ref for ref in refs if ref.tag]
        tags = [move_ref(to, ref, release.digest, key) if key else copy_ref(release, to, ref) for ref in refs]
    return Transfer(
        release=release.digest,
        ref=str(refs[0]) if refs else None,
        source=release.location,
        destination=to.location,
        targets=tuple(chosen),
        lacking=tuple(lacking),
        moved=len(code & copier.placed.keys()),
        reused=len(code - copier.placed.keys()),
        bytes=copier.copied_bytes,
        signed_by=signature.key if signature else release.signed_by,
        counter=tags[0].counter if tags else None,
    )


def _required(location: Path, flag: str) -> str:
    if not os.fspath(location):  # It would mean the default store.
        raise UsageError(f"{flag} is empty. Name a folder, a URL or a file.")
    return os.fspath(location)


def _refs(text: str) -> list[Ref]:
    return [ref] if isinstance(ref := parse_ref(text), Ref) else []


def check_targets(release: StoredRelease, targets: Collection[str]) -> list[str]:
    """Return `targets`, by default all that the store holds, or raise if it lacks one."""
    built = [target.name for target in release.root.targets]
    for target in targets:
        if target not in built:
            remedy = f"{target_hint(target, built)} Or add it to the manifest's targets."
            raise UsageError(f"`{release.root.name}` was built for {listing(built)}, not for {target}; {remedy}")
        if target not in release.layout:
            raise UsageError(
                f"{release.location} holds `{release.root.name}` only for {listing(release.layout)}, not for "
                f"{target}. Name a store that has it."
            )
    return sorted(set(targets or release.layout))


def _copy_blobs(
    release: StoredRelease,
    targets: Sequence[str],
    writer: PackWriter,
    related: set[str],
    trim: bool,
    progress: Progress,
) -> tuple[dict[str, set[str]], set[str], PackCopier]:
    """Copy the missing blobs. Return each target's packs at the destination, the code objects, and the copier."""
    names = {name for target in targets for name in release.layout[target]}
    present = writer.store.has_packs(names)
    copier = PackCopier(release.store, names - present, present, trim=trim)
    shards = [shard for shard in release.root.shards if shard.target in targets]
    code = _code_objects(release, {shard.digest for shard in shards}, copier, writer)
    blobs = {target: set[str]() for target in targets}
    for shard in shards:
        blobs[shard.target].update([shard.digest], code[shard.digest])
    wanted = set[str]().union(*blobs.values())
    if writer.store.remote and not release.store.remote:
        writer.share_indexes(release.store, present)
    placed = writer.locate(wanted, sorted(present | related))
    placed |= copier.copy(wanted - placed.keys(), writer, progress)
    _check_complete(release, copier, wanted - placed.keys())
    packs = {}
    for target in targets:
        its_places = {blob: placed[blob] for blob in blobs[target]}
        its_places |= merge_packs(writer, packs_to_merge(writer, set(its_places.values())), its_places)
        packs[target] = set(its_places.values())
    return packs, wanted - code.keys(), copier


def _code_objects(release: StoredRelease, shards: set[str], copier: PackCopier, to: PackWriter) -> dict[str, list[str]]:
    """List each shard's code objects. A shard is read from whichever side is on this machine."""
    local = to.locate(shards) if release.store.remote and not to.store.remote else {}
    code = {}
    for digest, name in local.items():
        with suppress(DamagedStoreError):
            code[digest] = blobs_of_shard(digest, to.opened(name).read(digest) or b"")
    try:
        code |= {digest: blobs_of_shard(digest, data) for digest, data in copier.read(shards - code.keys())}
    except DamagedStoreError as error:
        copier.errors.insert(0, error)
    _check_complete(release, copier, shards - code.keys())
    return code


def _check_complete(release: StoredRelease, copier: PackCopier, missing: Collection[str]) -> None:
    if missing:
        first = min(missing)
        why = copier.errors[0] if copier.errors else f"no pack of it lists {first if is_digest(first) else 'a blob'}."
        raise DamagedStoreError(f"{release.location} cannot supply {release.digest}, and no ref was moved: {why}")
