"""Checking that releases are complete and intact."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

from build_farm.model.errors import DamagedStoreError, ReleaseNotFoundError, UntrustedError
from build_farm.model.results import Verification
from build_farm.store.backends.remote import Part
from build_farm.store.documents import damaged
from build_farm.store.pack_format import Pack
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Location, open_store, store_of
from build_farm.store.trust import is_invalid, read_signatures


def verify(ref: str | None = None, *, store: Location = None) -> Verification:
    """Check every byte of one release, or of the whole store, against its digest. The result lists any damage."""
    opened = open_store(store) if ref is None else store_of(ref, store)
    backend, damage, objects = opened.backend, list[str](), set[str]()
    releases, intact = set[str](), set[str]()
    # A release may be removed after it was listed.
    removed = [ReleaseNotFoundError] if ref is None else []
    for name in [*map(str, backend.list_refs()), *backend.list_releases()] if ref is None else [ref]:
        with suppress(*removed), _collect(damage):
            release = opened.release(name)
            release.messages()
            if any(is_invalid(item, release.digest) for item in read_signatures(backend, release.digest)):
                error = damaged(Part.SIGNATURES.path(release.digest), "a signature does not match the release")
                damage.append(str(error))
            if release.digest not in releases:
                releases.add(release.digest)
                _check_blobs(release, objects, damage)
                errors: list[str] = []
                with suppress(DamagedStoreError):
                    release.retrying(partial(_check_packs, release, intact, errors))
                damage += errors
    return Verification(len(releases), len(objects), tuple(dict.fromkeys(damage)))


def _check_packs(release: StoredRelease, intact: set[str], errors: list[str]) -> None:
    """Add each of a release's packs to `intact`, or its damage to `errors`. Raise if any is damaged."""
    errors.clear()
    for name in sorted(set(chain(*release.layout.values())) - intact):
        with _collect(errors):
            if not Pack(name, release.store).is_intact():
                raise damaged(f"packs/{name}", "its bytes do not match its name")
            intact.add(name)
    if errors:
        raise DamagedStoreError(errors[0])


def _check_blobs(release: StoredRelease, seen: set[str], damage: list[str]) -> None:
    for ref in release.held():
        where = f"{release.root.name}, {ref.name} on {ref.target}: "
        with _collect(damage, where):
            for digest in (digest for variant in release.shard(ref).variants for digest in variant.built.blobs):
                if digest not in seen:
                    seen.add(digest)
                    with _collect(damage, where):
                        release.blob(digest, ref.target)


@contextmanager
def _collect(damage: list[str], where: str = "") -> Iterator[None]:
    try:
        yield
    except (DamagedStoreError, UntrustedError) as error:
        damage.append(f"{where}{error}")
