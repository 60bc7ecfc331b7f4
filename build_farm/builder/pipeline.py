"""A whole build: read, build what changed, and, if all is well, move the refs."""

import time
from contextlib import ExitStack
from functools import cache

from build_farm.builder.advice import with_advice
from build_farm.builder.options import BuildOptions
from build_farm.builder.outcome import Outcome
from build_farm.builder.receipts.reuse import Receipts
from build_farm.builder.workdir import open_workdir
from build_farm.manifest.reader import read_manifests
from build_farm.model.release import Ref
from build_farm.model.results import BuildResult, Progress, VariantResult
from build_farm.store.backends.registry import open_storage
from build_farm.toolchains.registry import why_reserved
from build_farm.workers.local_cache import LocalCache


def run_build(options: BuildOptions, progress: Progress | None) -> BuildResult:
    store = open_storage(options.store).require_writable()
    shared = open_storage(options.cache) if options.cache else None
    started, local_cache = time.monotonic(), LocalCache()
    # The work folder is opened only for a valid manifest, and closed only after the workers have ended.
    with ExitStack() as stack:
        stack.callback(local_cache.trim)
        opening = open_workdir(store, shared, read_only=options.cache_read_only, threads=options.threads)
        workdir = cache(lambda: stack.enter_context(opening))
        receipts = Receipts(options, local_cache, store, workdir)
        manifests, problems = read = read_manifests(options.manifests, why_reserved, receipts)
        # The stages also check --target and --scheduler.
        if problems or len(receipts.whole) < len(manifests) or options.targets or options.scheduler is not None:
            from build_farm.builder.stages import run_stages  # Its imports would double a build with nothing to do.

            outcome = run_stages(read, options, receipts, workdir, progress)
        else:
            now, warnings = time.monotonic(), [warning for manifest in manifests for warning in manifest.warnings]
            outcome = Outcome(manifests, now, now, warnings=warnings)
            if progress:
                progress.planned(sum(entry.variants for entry in receipts.entries()), 0)
        releases = {}
        for manifest in outcome.manifests if outcome.is_release else ():
            if last := receipts.whole.get(manifest.at.file):
                last.release.write(workdir().objects)
                releases[manifest.name] = last.release.digest
            elif manifest.name in outcome.releases:
                releases[manifest.name] = outcome.releases[manifest.name]
        # A narrowed build holds only a part, so what production follows must not move to it.
        tags = ([] if options.targets or options.only else [None]) + ([options.tag] if options.tag else [])
        try:
            for name, digest in releases.items():
                workdir().deliver(digest, [Ref(name, tag) for tag in tags])
        finally:
            if shared and not options.cache_read_only:
                workdir().results = receipts.cached_results() | workdir().results
            workdir().share(options.threads)
        if options.shard:
            workdir().check_kept()
        moved = tuple(str(Ref(name, tag)) for name in releases for tag in tags)
        reused_warnings = (warning for entry in receipts.entries() for warning in entry.warnings)
        all_warnings = (*workdir().warnings(), *sorted({*outcome.warnings, *reused_warnings}))
    results, unlisted = _results(outcome, receipts, all_variants=options.all_variants)
    phases = {"planning": outcome.planned_at - started, "compiling": outcome.compiled_at - outcome.planned_at}
    phases["publishing"] = time.monotonic() - outcome.compiled_at
    flags = [*(["--store", store.location] if options.store else []), *options.flags]
    return BuildResult(releases, moved, outcome.compiled, with_advice(results, flags), all_warnings, phases, unlisted)


def _results(outcome: Outcome, receipts: Receipts, *, all_variants: bool) -> tuple[list[VariantResult], int]:
    """List the results in the manifests' order, and count those that are left out."""
    results, unlisted = list[VariantResult](), 0
    for manifest in outcome.manifests:
        for outline in manifest.outlines:
            if not (entry := receipts.reused.get(manifest.at.file, {}).get(outline.name)):
                results += outcome.results.get((manifest.name, outline.name), ())
            elif all_variants or entry.is_notable:
                results += entry.unpacked(manifest, outline.lines[0])
            else:
                unlisted += entry.variants
    return results, unlisted
