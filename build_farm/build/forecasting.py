"""Looking a plan up in a store: in the build cache for what would compile, and in the release for why."""

from collections.abc import Iterable, Mapping, Sequence

from build_farm.build import keys
from build_farm.build.planning import Family
from build_farm.build.pool import Pool
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError, listing
from build_farm.model.forecast import why_compiled
from build_farm.model.pairing import Member
from build_farm.model.results import Contents, Forecast
from build_farm.model.variants import Built
from build_farm.store.cache import Cache
from build_farm.store.claims import Claim
from build_farm.store.objects import Objects
from build_farm.store.storage import UnlistableError
from build_farm.store.store import Location, Store, existing_storage


class _NoClaim(Claim):
    """A plan writes nothing, and relies on nothing."""

    def keep(self, files: Iterable[str]) -> None:
        pass


def forecast_for(families: Sequence[Family], pool: Pool, location: Location, against: str | None) -> Forecast | None:
    try:
        store = Store(existing_storage(location))  # Nothing is served, so signatures do not matter.
        names = sorted({family.manifest.name for family in families})
        if against and len(names) > 1:
            raise UsageError(f"--against names one release, and there are several manifests: {listing(names)}.")
        releases = {name: _contents(store, against or name, needed=bool(against)) for name in names}
        return _forecast(families, pool, store, releases)
    except StoreError:
        if location or against:
            raise
        return None  # Listing variants needs no store, and the caller named none.


def _contents(store: Store, ref: str, *, needed: bool) -> Contents | None:
    try:
        release = store.release(ref)
    except ReleaseNotFoundError:
        if needed:
            raise
        return None
    return Contents(release.digest, release.root, tuple(map(release.shard, release.held())))


def _cached(cache: Cache, group: str) -> Mapping[str, object]:
    try:
        return cache.read(group)
    except UnlistableError:
        return {}


def _forecast(families: Sequence[Family], pool: Pool, store: Store, releases: dict[str, Contents | None]) -> Forecast:
    cache = Cache(store.storage)
    planned: dict[str, dict[Member, str]] = {name: {} for name in releases}
    cached: dict[Member, object] = {}
    for family in families:
        installation = pool.installation(family.site.env, family.kernel.toolchain)
        results = _cached(cache, keys.group_key(family, installation))
        inputs = (family.site.target, family.kernel, fingerprint(family.site.env), (installation.toolchain,))
        for variant in family.variants:
            member = Member(*inputs, variant.specialization, variant.origin)
            planned[variant.release][member] = variant.id
            cached[member] = results.get(keys.job_key(variant.specialization))
    sound = {hit.digest for hit in cached.values() if isinstance(hit, Built)}
    if sound and not store.storage.remote:  # Checking a remote's code objects would download them.
        sound = Objects(store.storage, _NoClaim(store.storage)).sound(sound)
    missing = {m for m, hit in cached.items() if hit is None or (isinstance(hit, Built) and hit.digest not in sound)}
    causes = {
        ids[member]: own
        for name, ids in planned.items()
        for member, own in why_compiled(releases[name], list(ids), missing.intersection(ids)).items()
    }
    against = {name: release.digest if release else None for name, release in releases.items()}
    return Forecast(store.storage.location, against, causes)
