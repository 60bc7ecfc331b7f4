"""A whole build: plan, compile, and, if all is well, publish."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import msgspec
from msgspec import Struct

from build_farm.build.advice import with_advice
from build_farm.build.assembly import shards_of
from build_farm.build.compiling import compile_all
from build_farm.build.outcomes import Outcomes
from build_farm.build.planning import Family, plan
from build_farm.build.pool import Pool
from build_farm.build.scheduling import Caps, open_runner
from build_farm.build.workplace import Workplace, open_workplace
from build_farm.model.release import Ref
from build_farm.model.results import BuildResult, Progress, VariantResult
from build_farm.model.variants import Toolchain
from build_farm.store.publishing import publish
from build_farm.store.storage import Storage

Member = tuple[Family, list[VariantResult]]


class Order(Struct, frozen=True):
    manifests: Sequence[str | os.PathLike[str]]
    store: Storage
    targets: Sequence[str]
    only: str | None
    tag: str | None
    jobs: int
    caps: Caps
    # The flags that a rebuild of one variant must repeat.
    flags: Sequence[str]
    warnings_as_errors: bool = False
    cache: Storage | None = None
    cache_read_only: bool = False
    # This part, counted from 0, of so many.
    shard: tuple[int, int] | None = None
    scheduler: str | None = None


def run_build(order: Order, progress: Progress | None) -> BuildResult:
    # The workplace is opened only for a sound manifest, and closed only after the workers have ended.
    with ExitStack() as outer:
        with Pool(order.jobs) as pool, open_runner(pool, order.caps, order.scheduler) as runner:
            planned = plan(
                order.manifests,
                pool,
                targets=order.targets,
                only=order.only,
                timeout=order.caps.seconds,
                warnings_as_errors=order.warnings_as_errors,
            )
            families = _share_of(planned.families, *order.shard) if order.shard else planned.families
            workplace = outer.enter_context(
                open_workplace(order.store, order.cache, read_only=order.cache_read_only, threads=order.jobs)
            )
            outcomes = Outcomes(pool, workplace, runner, progress)
            by_family = compile_all(families, outcomes, afresh=order.only is not None, whole=not order.shard)
            toolchains = {id(f): pool.installation(f.site.env, f.kernel.toolchain).toolchain for f in families}
        results = [result for own in by_family for result in own]
        releases: dict[str, str] = {}
        if not order.shard and all(result.status != "failed" for result in results):
            releases = _published(workplace, list(zip(families, by_family, strict=True)), toolchains, order.jobs)
        # A narrowed build holds only a part, so what production follows must not move to it.
        tags = ([] if order.targets or order.only else [None]) + ([order.tag] if order.tag else [])
        try:
            for name, digest in releases.items():
                workplace.deliver(digest, [Ref(name, tag) for tag in tags])
        finally:
            workplace.share(order.jobs)
        if order.shard:
            workplace.check_kept()
        moved = tuple(str(Ref(name, tag)) for name in releases for tag in tags)
        warnings = (*workplace.warnings(), *planned.warnings)
    return BuildResult(releases, moved, outcomes.compiled, with_advice(results, order.flags), warnings)


def _share_of(families: Sequence[Family], part: int, parts: int) -> list[Family]:
    """Dealt out in turn, since neighbours cost about the same, and in an order that every machine agrees on."""
    ids = sorted((f.site.target.name, f.kernel.source, v.id) for f in families for v in f.variants)
    ours = {id_ for _, _, id_ in ids[part::parts]}
    kept = ((f, [at for at, variant in enumerate(f.variants) if variant.id in ours]) for f in families)
    return [
        msgspec.structs.replace(
            f, bounds=tuple(f.bounds[at] for at in own), variants=tuple(f.variants[at] for at in own)
        )
        for f, own in kept
        if own
    ]


def _published(
    workplace: Workplace, built: Sequence[Member], toolchains: Mapping[int, Toolchain], threads: int
) -> dict[str, str]:
    members: dict[str, list[Member]] = {}
    for member in built:
        members.setdefault(member[0].manifest.name, []).append(member)
    return {
        name: publish(
            workplace.objects,
            name=name,
            toolchains=(toolchains[id(family)] for family, _ in pairs),
            targets=(family.site.target for family, _ in pairs),
            shards=shards_of(pairs),
            messages={r.variant.id: r.failure.message for _, own in pairs for r in own if r.failure},
            threads=threads,
        )
        for name, pairs in members.items()
    }
