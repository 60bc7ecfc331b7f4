"""A whole build: plan, compile, and, if all is well, publish."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import msgspec

from build_farm.builder.advice import with_advice
from build_farm.builder.fallbacks import compile_all
from build_farm.builder.jobs import Jobs
from build_farm.builder.options import BuildOptions
from build_farm.builder.runner import open_runner
from build_farm.builder.shards import shards_of
from build_farm.builder.stopwatch import Stopwatch
from build_farm.builder.workdir import WorkDir, open_workdir
from build_farm.model.release import Ref
from build_farm.model.results import BuildResult, Progress, VariantResult
from build_farm.model.variants import Toolchain
from build_farm.planner.plan import KernelPlan, plan
from build_farm.store.backends.registry import open_storage
from build_farm.store.publish import publish
from build_farm.workers.pool import Pool, usable_cores

Member = tuple[KernelPlan, list[VariantResult]]


def run_build(options: BuildOptions, progress: Progress | None) -> BuildResult:
    store, jobs, stopwatch = (
        open_storage(options.store).require_writable(),
        options.jobs or usable_cores(),
        Stopwatch(progress),
    )
    cache = open_storage(options.cache) if options.cache else None
    # The workplace is opened only for a sound manifest, and closed only after the workers have ended.
    with ExitStack() as outer:
        with Pool(jobs, options.timeout) as pool, open_runner(pool, options.limits, options.scheduler) as runner:
            planned = plan(
                options.manifests,
                pool,
                targets=options.targets,
                only=options.only,
                warnings_as_errors=options.warnings_as_errors,
            )
            kernel_plans = _share_of(planned.kernel_plans, *options.part) if options.part else planned.kernel_plans
            workdir = outer.enter_context(open_workdir(store, cache, read_only=options.cache_read_only, threads=jobs))
            compiles = Jobs(pool, workdir, runner, stopwatch)
            by_plan = compile_all(kernel_plans, compiles, afresh=options.only is not None, whole=not options.shard)
            toolchains = {id(f): pool.installation(f.site.env, f.kernel.toolchain).toolchain for f in kernel_plans}
        results = [result for own in by_plan for result in own]
        releases: dict[str, str] = {}
        if not options.shard and all(result.status != "failed" for result in results):
            releases = _published(workdir, list(zip(kernel_plans, by_plan, strict=True)), toolchains, jobs)
        # A narrowed build holds only a part, so what production follows must not move to it.
        tags = ([] if options.targets or options.only else [None]) + ([options.tag] if options.tag else [])
        try:
            for name, digest in releases.items():
                workdir.deliver(digest, [Ref(name, tag) for tag in tags])
        finally:
            workdir.share(jobs)
        if options.shard:
            workdir.check_kept()
        moved = tuple(str(Ref(name, tag)) for name in releases for tag in tags)
        warnings = (*workdir.warnings(), *planned.warnings)
    flags = [*(["--store", store.location] if options.store else []), *options.flags]
    return BuildResult(releases, moved, compiles.compiled, with_advice(results, flags), warnings, stopwatch.phases())


def _share_of(kernel_plans: Sequence[KernelPlan], part: int, parts: int) -> list[KernelPlan]:
    """Dealt out in turn, since neighbours cost about the same, and in an order that every machine agrees on."""
    ids = sorted((f.site.target.name, f.kernel.source, v.id) for f in kernel_plans for v in f.variants)
    ours = {id_ for _, _, id_ in ids[part::parts]}
    kept = ((f, [at for at, variant in enumerate(f.variants) if variant.id in ours]) for f in kernel_plans)
    return [
        msgspec.structs.replace(
            f, bounds=tuple(f.bounds[at] for at in own), variants=tuple(f.variants[at] for at in own)
        )
        for f, own in kept
        if own
    ]


def _published(
    workdir: WorkDir, built: Sequence[Member], toolchains: Mapping[int, Toolchain], threads: int
) -> dict[str, str]:
    members: dict[str, list[Member]] = {}
    for member in built:
        members.setdefault(member[0].manifest.name, []).append(member)
    return {
        name: publish(
            workdir.objects,
            name=name,
            toolchains=(toolchains[id(kernel_plan)] for kernel_plan, _ in pairs),
            targets=(kernel_plan.site.target for kernel_plan, _ in pairs),
            shards=shards_of(pairs),
            messages={r.variant.id: r.failure.message for _, own in pairs for r in own if r.failure},
            threads=threads,
        )
        for name, pairs in members.items()
    }
