"""Plans, compiles and publishes the entries that no receipt covers."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from build_farm.builder.advice import capture_warnings
from build_farm.builder.fallbacks import compile_all, lost_generality
from build_farm.builder.jobs import Jobs
from build_farm.builder.library_versions import Libraries
from build_farm.builder.options import BuildOptions
from build_farm.builder.outcome import Outcome
from build_farm.builder.receipts.reuse import Receipts
from build_farm.builder.receipts.writing import BuiltEntry, ReceiptWriter
from build_farm.builder.runner import open_runner
from build_farm.builder.shards import PlanResults, conflicts, shards_of
from build_farm.builder.workdir import WorkDir
from build_farm.manifest.reader import read_manifests
from build_farm.model.errors import ManifestError, Problem
from build_farm.model.manifest import Manifest
from build_farm.model.results import Progress
from build_farm.planner.plan import KernelPlan, Planned, plan_manifests
from build_farm.store.cache import Cache
from build_farm.store.publish import publish
from build_farm.toolchains.registry import why_reserved
from build_farm.workers.pool import Pool


def run_stages(
    read: tuple[list[Manifest], list[Problem]],
    options: BuildOptions,
    receipts: Receipts,
    workdir: Callable[[], WorkDir],
    progress: Progress | None,
) -> Outcome:
    """Build the entries in `read`, the result of `read_manifests`. `workdir` is called only if they are valid."""
    with (
        Pool(options.threads, options.timeout, local_cache=receipts.local_cache) as pool,
        open_runner(pool, options.limits, options.scheduler) as runner,
    ):
        planned = _plan(read, options, receipts, pool)
        plans = _share_of(planned.kernel_plans, *options.part) if options.part else planned.kernel_plans
        libraries = Libraries(receipts.state)
        libraries.versions(plans)  # As they are now, and not after hours of compiling.
        reused = sum(entry.variants for entry in receipts.entries())
        jobs, planned_at = Jobs(pool, workdir(), runner, progress, reused), time.monotonic()
        by_plan = compile_all(plans, jobs, afresh=options.only is not None, whole=not options.shard)
    outcome = Outcome(planned.manifests, planned_at, time.monotonic(), jobs.compiled, list(planned.warnings))
    built = list(zip(plans, by_plan, strict=True))
    entries = _by_entry(planned, built)
    for name, its_entries in entries.items():
        for entry_name, entry in its_entries.items():
            outcome.results[name, entry_name] = [result for _, results in entry.built for result in results]
            outcome.warnings += entry.warnings
    outcome.is_release = not options.shard and all(result.status != "failed" for result in chain(*by_plan))
    if outcome.is_release:
        if problems := list(conflicts(built)):
            raise ManifestError(problems)
        for manifest in planned.manifests:
            has_variants = receipts.reused.get(manifest.at.file) or any(
                e.built for e in entries[manifest.name].values()
            )
            if has_variants and manifest.at.file not in receipts.whole:
                digest = _publish(
                    manifest, entries[manifest.name], options, receipts, workdir(), jobs, libraries, planned
                )
                outcome.releases[manifest.name] = digest
    return outcome


def _plan(read: tuple[list[Manifest], list[Problem]], options: BuildOptions, receipts: Receipts, pool: Pool) -> Planned:
    """Plan the entries that were read, and then also the skipped ones that prove to share a kernel with them."""
    while True:
        planned = plan_manifests(*read, pool, options.targets, options.only, options.warnings_as_errors)
        kernels: dict[str, set[tuple[str, str]]] = {}
        for plan in planned.kernel_plans:
            kernels.setdefault(plan.manifest.at.file, set()).add((plan.site.target.name, plan.kernel.source))
        overlaps = [receipts.note_planned(*item) for item in kernels.items()]
        if not any(overlaps):
            return planned
        read = read_manifests(options.manifests, why_reserved, receipts)


def _share_of(plans: Sequence[KernelPlan], part: int, parts: int) -> list[KernelPlan]:
    """Deal the variants out in turn, since neighbours cost about the same, in an order that every machine agrees on."""
    ids = sorted((plan.site.target.name, plan.kernel.source, v.id) for plan in plans for v in plan.variants)
    ours = {id_ for _, _, id_ in ids[part::parts]}
    return [plan for plan in (plan.narrowed(ours) for plan in plans) if plan.variants]


def _by_entry(planned: Planned, built: Sequence[PlanResults]) -> dict[str, dict[str, BuiltEntry]]:
    """Group by the manifest's name, and then by the entry's."""
    entries: dict[str, dict[str, BuiltEntry]] = {manifest.name: {} for manifest in planned.manifests}
    for item in planned.expanded:
        entry = entries[item.manifest.name].setdefault(item.entry.name, BuiltEntry())
        entry.expanded.append(item)
        entry.warnings += item.warnings
    for plan, results in built:
        entry = entries[plan.manifest.name][plan.entry.name]
        entry.built.append((plan, results))
        entry.warnings += [*lost_generality(plan, results), *capture_warnings(results)]
    return entries


def _publish(
    manifest: Manifest,
    entries: Mapping[str, BuiltEntry],
    options: BuildOptions,
    receipts: Receipts,
    workdir: WorkDir,
    jobs: Jobs,
    libraries: Libraries,
    planned: Planned,
) -> str:
    built = [pair for entry in entries.values() for pair in entry.built]
    plans, reused = [plan for plan, _ in built], receipts.reused.get(manifest.at.file, {}).values()
    messages = {r.variant.id: r.failure.message for _, results in built for r in results if r.failure}
    release, packs = publish(
        workdir.objects,
        name=manifest.name,
        toolchains=chain((plan.installation.toolchain for plan in plans), *(entry.toolchains for entry in reused)),
        libraries=dict(sorted(libraries.versions(plans).union(*(entry.libraries for entry in reused)))),
        targets=chain((plan.site.target for plan in plans), *(entry.targets for entry in reused)),
        shards=shards_of(built),
        reused=dict(chain(*(entry.shards for entry in reused))),
        messages=messages | {id_: text for entry in reused for id_, text in entry.messages.items()},
        threads=options.threads,
    )
    # That warning names the first manifest that uses the compiler, so it belongs to no receipt.
    if receipts.is_enabled and not planned.has_mixed_installation:
        ReceiptWriter(receipts, manifest, jobs, libraries, Cache(workdir.objects.storage)).write(
            entries, release, packs
        )
    return release.digest
