"""Checking that releases are whole."""

from build_farm.model.errors import DamagedStoreError, ReleaseNotFoundError, UntrustedError
from build_farm.model.results import Verification
from build_farm.store.documents import damaged
from build_farm.store.packs import Pack, open_pack
from build_farm.store.releases import StoredRelease, signatures_name
from build_farm.store.store import Store
from build_farm.store.trust import read_signatures, sound_signatures


def verify(store: Store, ref: str | None) -> Verification:
    """Read every shard and code object of one release, or of all, and check each against its digest."""
    damage: list[str] = []
    releases: set[str] = set()
    objects: set[str] = set()
    packs: set[str] = set()
    for name in [ref] if ref is not None else [*map(str, store.refs()), *store.releases()]:
        try:
            release = store.release(name)
            release.messages()
            signatures = read_signatures(store.storage, release.digest)
            if len(sound_signatures(signatures, release.digest)) < len(signatures):
                damage.append(str(damaged(signatures_name(release.digest), "a signature does not match the release")))
        except (DamagedStoreError, UntrustedError) as error:
            damage.append(str(error))
            continue
        except ReleaseNotFoundError:
            if ref is not None:
                raise
            continue  # It was removed since it was listed.
        if release.digest not in releases:
            releases.add(release.digest)
            packs.update(*release.layout.values())
            damage += _check(release, objects)
    for name in sorted(packs):
        pack = open_pack(name, store.storage.open(f"packs/{name}"))
        if not isinstance(pack, Pack):
            damage.append(str(pack))
        elif not pack.is_intact():
            damage.append(str(damaged(f"packs/{name}", "its bytes do not match its name")))
    return Verification(len(releases), len(objects), tuple(dict.fromkeys(damage)))


def _check(release: StoredRelease, seen: set[str]) -> list[str]:
    damage = []
    for ref in release.held():
        where = f"{release.root.name}, {ref.name} on {ref.target}"
        try:
            shard = release.shard(ref)
        except DamagedStoreError as error:
            damage.append(f"{where}: {error}")
            continue
        for digest in (variant.built.digest for variant in shard.variants):
            if digest not in seen:
                seen.add(digest)
                try:
                    release.blob(digest, ref.target)
                except DamagedStoreError as error:
                    damage.append(f"{where}: {error}")
    return damage
