"""A whole build: plan, compile, and, if all is well, publish."""

import os
import shlex
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from build_farm.build.assembly import shards_of
from build_farm.build.compiling import compile_all
from build_farm.build.outcomes import Outcomes
from build_farm.build.planning import Family, plan
from build_farm.build.pool import Pool
from build_farm.build.scheduling import Caps, open_runner
from build_farm.model.release import Ref
from build_farm.model.results import BuildResult, PlannedVariant, Progress, VariantResult
from build_farm.model.values import value_key
from build_farm.store.objects import Objects
from build_farm.store.publishing import publish
from build_farm.store.store import open_store


class Order(Struct, frozen=True):
    manifests: Sequence[str | os.PathLike[str]]
    store: str
    targets: Sequence[str]
    only: str | None
    tag: str | None
    jobs: int
    caps: Caps
    # The flags that a rebuild of one variant must repeat.
    flags: Sequence[str]
    warnings_as_errors: bool = False
    scheduler: str | None = None


def run_build(order: Order, progress: Progress | None) -> BuildResult:
    with Pool(order.jobs) as pool, open_runner(pool, order.caps, order.scheduler) as runner:
        planned = plan(
            order.manifests,
            pool,
            targets=order.targets,
            only=order.only,
            timeout=order.caps.seconds,
            warnings_as_errors=order.warnings_as_errors,
        )
        families, warnings = planned.families, planned.warnings
        store = open_store(order.store, create=True)
        objects = Objects(store.storage)
        outcomes = Outcomes(pool, store.storage, objects, runner, progress)
        by_family = compile_all(families, outcomes, afresh=order.only is not None)
        toolchains = {id(f): pool.installation(f.site.env, f.kernel.toolchain).toolchain for f in families}
    results = [result for own in by_family for result in own]
    if any(result.status == "failed" for result in results):
        return BuildResult({}, (), outcomes.compiled, _with_advice(results, order), warnings)

    members: dict[str, list[tuple[Family, list[VariantResult]]]] = {}
    for family, own in zip(families, by_family, strict=True):
        members.setdefault(family.manifest.name, []).append((family, own))
    releases = {
        name: publish(
            store.storage,
            objects,
            name=name,
            toolchains=(toolchains[id(family)] for family, _ in pairs),
            targets=(family.site.target for family, _ in pairs),
            shards=shards_of(pairs),
            messages={r.variant.id: r.failure.message for _, own in pairs for r in own if r.failure},
            threads=order.jobs,
        )
        for name, pairs in members.items()
    }
    # A narrowed build holds only a part, so what production follows must not move to it.
    tags = ([] if order.targets or order.only else [None]) + ([order.tag] if order.tag else [])
    moved = [Ref(name, tag) for name in releases for tag in tags]
    for ref in moved:
        store.move(ref, releases[ref.name])
    return BuildResult(releases, tuple(map(str, moved)), outcomes.compiled, _with_advice(results, order), warnings)


def _with_advice(results: Sequence[VariantResult], order: Order) -> tuple[VariantResult, ...]:
    if not any(result.failure for result in results):
        return tuple(results)

    def config_key(variant: PlannedVariant) -> str:
        return value_key((variant.release, variant.name, variant.config))

    fine: dict[str, dict[str, bool]] = {}
    for result in results:
        targets, name = fine.setdefault(config_key(result.variant), {}), result.variant.target.name
        targets[name] = targets.get(name, True) and not result.failure

    def advised(result: VariantResult) -> VariantResult:
        variant = result.variant
        manifest = os.path.join(".", variant.manifest) if variant.manifest.startswith("-") else variant.manifest
        command = ["build-farm", "build", manifest, "--only", variant.id, *order.flags]
        builds_on = tuple(name for name, ok in fine[config_key(variant)].items() if ok)
        return msgspec.structs.replace(result, builds_on=builds_on, rebuild=shlex.join(command))

    return tuple(advised(result) if result.failure else result for result in results)
