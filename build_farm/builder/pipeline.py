"""A whole build: plan, compile, and, if all is well, publish."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain

from build_farm.builder.advice import with_advice
from build_farm.builder.fallbacks import compile_all, lost_generality
from build_farm.builder.jobs import Jobs
from build_farm.builder.library_versions import library_versions
from build_farm.builder.options import BuildOptions
from build_farm.builder.runner import open_runner
from build_farm.builder.shards import PlanResults, conflicts, shards_of
from build_farm.builder.workdir import WorkDir, open_workdir
from build_farm.model.abi import HostFiles
from build_farm.model.errors import ManifestError, Problem
from build_farm.model.release import Ref
from build_farm.model.results import BuildResult, Progress, VariantResult
from build_farm.planner.plan import KernelPlan, make_plan
from build_farm.store.backends.registry import open_storage
from build_farm.store.publish import publish
from build_farm.workers.pool import Pool, usable_cores


def run_build(options: BuildOptions, progress: Progress | None) -> BuildResult:
    store = open_storage(options.store).require_writable()
    cache = open_storage(options.cache) if options.cache else None
    threads, started = options.jobs or usable_cores(), time.monotonic()
    # The work folder is opened only for a valid manifest, and closed only after the workers have ended.
    with ExitStack() as stack:
        with Pool(threads, options.timeout) as pool, open_runner(pool, options.limits, options.scheduler) as runner:
            planned = make_plan(options.manifests, pool, options.targets, options.only, options.warnings_as_errors)
            plans = _share_of(planned.kernel_plans, *options.part) if options.part else planned.kernel_plans
            libraries = library_versions(plans)
            workdir = stack.enter_context(
                open_workdir(store, cache, read_only=options.cache_read_only, threads=threads)
            )
            jobs, planned_at = Jobs(pool, workdir, runner, progress), time.monotonic()
            by_plan = compile_all(plans, jobs, afresh=options.only is not None, whole=not options.shard)
            compiled_at = time.monotonic()
        results = [result for plan_results in by_plan for result in plan_results]
        releases: dict[str, str] = {}
        if not options.shard and all(result.status != "failed" for result in results):
            built = list(zip(plans, by_plan, strict=True))
            if problems := list(conflicts(built)):
                raise ManifestError(problems)
            releases = _publish(workdir, built, libraries, threads)
        # A narrowed build holds only a part, so what production follows must not move to it.
        tags = ([] if options.targets or options.only else [None]) + ([options.tag] if options.tag else [])
        try:
            for name, digest in releases.items():
                workdir.deliver(digest, [Ref(name, tag) for tag in tags])
        finally:
            workdir.share(threads)
        if options.shard:
            workdir.check_kept()
        moved = tuple(str(Ref(name, tag)) for name in releases for tag in tags)
        warnings = (
            *workdir.warnings(),
            *planned.warnings,
            *chain(*map(lost_generality, plans, by_plan)),
            *_interruptions(results),
        )
    phases = {"planning": planned_at - started, "compiling": compiled_at - planned_at}
    phases["publishing"] = time.monotonic() - compiled_at
    flags = [*(["--store", store.location] if options.store else []), *options.flags]
    return BuildResult(releases, moved, jobs.compiled, with_advice(results, flags), warnings, phases)


def _interruptions(results: Sequence[VariantResult]) -> Iterator[Problem]:
    for result in results:
        launch, variant = result.built and result.built.launch, result.variant
        for what in launch.capture.interruptions if isinstance(launch, HostFiles) and launch.capture else ():
            cause = f"{variant.name} on {variant.target.name}: after native code, which is not run, the call {what}"
            remedy = "if it would go on to compile another module, capture that one in an entry of its own"
            yield Problem.of("not-covered", variant.at, cause, remedy, name=variant.name)


def _share_of(plans: Sequence[KernelPlan], part: int, parts: int) -> list[KernelPlan]:
    """Deal the variants out in turn, since neighbours cost about the same, in an order that every machine agrees on."""
    ids = sorted((plan.site.target.name, plan.kernel.source, v.id) for plan in plans for v in plan.variants)
    ours = {id_ for _, _, id_ in ids[part::parts]}
    return [plan for plan in (plan.narrowed(ours) for plan in plans) if plan.variants]


def _publish(
    workdir: WorkDir, built: Sequence[PlanResults], libraries: Mapping[str, Mapping[str, str]], threads: int
) -> dict[str, str]:
    by_release: dict[str, list[PlanResults]] = {}
    for plan, results in built:
        by_release.setdefault(plan.manifest.name, []).append((plan, results))
    return {
        name: publish(
            workdir.objects,
            name=name,
            toolchains=(plan.installation.toolchain for plan, _ in pairs),
            libraries=libraries[name],
            targets=(plan.site.target for plan, _ in pairs),
            shards=shards_of(pairs),
            messages={r.variant.id: r.failure.message for _, results in pairs for r in results if r.failure},
            threads=threads,
        )
        for name, pairs in by_release.items()
    }
