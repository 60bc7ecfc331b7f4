"""Looking a plan up in a store: in the build cache for what would compile, and in the release for why."""

from collections import Counter
from collections.abc import Sequence

from build_farm.analysis.pairing import Member
from build_farm.analysis.rebuild_causes import why_compiled
from build_farm.analysis.tuning import timed
from build_farm.analysis.variant_counts import explain, share_key
from build_farm.builder import cache_keys
from build_farm.builder.options import BuildOptions
from build_farm.builder.preview.probes import could_be_dynamic
from build_farm.manifest.reader import read_manifests
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import ReleaseNotFoundError, StoreError, UsageError, listing
from build_farm.model.release import Contents
from build_farm.model.results import Forecast, IncompletePlanError, Plan, PlanProgress, Timed
from build_farm.model.variants import Built
from build_farm.planner.plan import KernelPlan, plan_manifests
from build_farm.store.backends.base import Storage
from build_farm.store.backends.files import FileRemote
from build_farm.store.backends.registry import open_storage
from build_farm.store.cache import Cache
from build_farm.store.claims import Claim
from build_farm.store.publish import Objects
from build_farm.store.store import Location, Store
from build_farm.toolchains.registry import why_reserved
from build_farm.workers.pool import Pool


def run_plan(options: BuildOptions, against: str | None, progress: PlanProgress | None) -> Plan:
    with Pool(options.threads, options.timeout) as pool:
        selection = (options.targets, options.only, options.warnings_as_errors)
        manifests, problems = read_manifests(options.manifests, why_reserved)
        planned = plan_manifests(manifests, problems, pool, *selection, keep_going=True, progress=progress)
        advice = could_be_dynamic(planned.kernel_plans, pool, options.limits)
    forecast = _forecast_for(planned.kernel_plans, options.store, against)
    variants = tuple(variant for plan in planned.kernel_plans for variant in plan.variants)
    savings: dict[tuple[str, str, str, str], Counter[str]] = {}
    for plan, names in zip(planned.kernel_plans, advice, strict=True):
        saved = savings.setdefault(share_key(plan.variants[0]), Counter())
        saved.update({name: len(plan.variants) - left for name, left in names.items()})
    shares = explain(variants, pool.local_cache.seconds(), savings)
    result = Plan(variants, planned.warnings, shares, pool.jobs, planned.traced, forecast, _timed(planned.kernel_plans))
    if planned.problems:
        raise IncompletePlanError(planned.problems, result)
    return result


def _timed(kernel_plans: Sequence[KernelPlan]) -> tuple[Timed, ...]:
    """List the kernels that would be timed. As in the release, one entry's winners also serve another's variants."""
    by_kernel: dict[tuple[str, str, str], list[KernelPlan]] = {}
    for plan in kernel_plans:
        by_kernel.setdefault((plan.manifest.name, plan.site.target.name, plan.kernel.source), []).append(plan)
    timings = (
        timed(
            plans[0].kernel,
            target,
            next(filter(None, (plan.binding.tuner for plan in plans)), None),
            (bound.specialization for plan in plans for bound in plan.bounds),
            [winner for plan in plans for winner in plan.binding.winners],
        )
        for (_, target, _), plans in by_kernel.items()
    )
    return tuple(dict.fromkeys(filter(None, timings)))


def _forecast_for(kernel_plans: Sequence[KernelPlan], location: Location, against: str | None) -> Forecast | None:
    try:
        storage = open_storage(location)
        store = Store(FileRemote(storage).require_existing())  # Nothing is served, so signatures do not matter.
        names = sorted({plan.manifest.name for plan in kernel_plans})
        if against and len(names) > 1:
            raise UsageError(f"--against names one release, and there are several manifests: {listing(names)}.")
        releases = {name: _contents(store, against or name, needed=bool(against)) for name in names}
        return _forecast(kernel_plans, storage, releases)
    except StoreError:
        if location or against:
            raise
        return None  # Listing variants needs no store, and the caller named none.


def _contents(store: Store, ref: str, *, needed: bool) -> Contents | None:
    try:
        return store.release(ref).contents()
    except ReleaseNotFoundError:
        if needed:
            raise
        return None


def _forecast(kernel_plans: Sequence[KernelPlan], storage: Storage, releases: dict[str, Contents | None]) -> Forecast:
    cache = Cache(storage)
    planned: dict[str, dict[Member, str]] = {name: {} for name in releases}
    cached: dict[Member, object] = {}
    for plan in kernel_plans:
        results = cache.read(cache_keys.group_key(plan)) if storage.listable else {}
        inputs = (plan.site.target, plan.kernel, fingerprint(plan.site.env), (plan.installation.toolchain,))
        for variant in plan.variants:
            member = Member(*inputs, variant.specialization, variant.origin)
            planned[variant.release][member] = variant.id
            cached[member] = results.get(cache_keys.job_key(variant.specialization))
    intact = {blob for hit in cached.values() if isinstance(hit, Built) for blob in hit.blobs}
    if intact and not storage.remote:  # Checking a remote's code objects would download them.
        intact = Objects(storage, Claim(None)).intact(intact)
    missing = {m for m, hit in cached.items() if hit is None or (isinstance(hit, Built) and set(hit.blobs) - intact)}
    causes = {
        ids[member]: reasons
        for name, ids in planned.items()
        for member, reasons in why_compiled(releases[name], list(ids), missing.intersection(ids)).items()
    }
    against = {name: release.digest if release else None for name, release in releases.items()}
    return Forecast(storage.location, against, causes)
