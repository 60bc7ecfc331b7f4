"""The result of each planned variant: from the build cache, or else from a worker."""

import os
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.analysis.limits import overruns
from build_farm.builder import cache_keys
from build_farm.builder.history import CompileHistory
from build_farm.builder.runner import Runner
from build_farm.builder.workdir import WorkDir
from build_farm.model.manifest import CallEntry
from build_farm.model.results import PlannedVariant, Progress, VariantResult
from build_farm.model.values import show_config
from build_farm.model.variants import Built, Failed
from build_farm.planner.plan import KernelPlan
from build_farm.store.cache import Cache, Key, Results, by_group
from build_farm.toolchains.base import Job, JobResult
from build_farm.workers.diagnosis import split_log
from build_farm.workers.missing_instructions import with_missing_instructions
from build_farm.workers.pool import Pool

_CACHED_FAILURE = "This failure is from the build cache; the rebuild command compiles it again."


class Request(Struct, frozen=True):
    """A variant to build."""

    plan: KernelPlan
    variant: PlannedVariant
    # A point at which the entry's host function launches it.
    point: int | None
    # A rule may drop it, so a failure from the cache will do. Any other is compiled again, for a fresh log.
    may_fail: bool

    def job(self, previous: Built | Failed | None) -> Job:
        entry, kernel = self.plan.entry, self.plan.kernel
        replay = (entry, self.point) if isinstance(entry, CallEntry) and self.point is not None else None
        files = self.plan.binding.files
        return Job(
            kernel.toolchain,
            entry.kernel,
            kernel.source,
            self.variant.specialization,
            files,
            replay,
            self.plan.scope,
            previous,
        )


class Jobs:
    def __init__(self, pool: Pool, workdir: WorkDir, runner: Runner, progress: Progress | None) -> None:
        self.compiled = 0
        self._pool = pool
        self._workdir = workdir
        self._runner = runner
        self._progress = progress
        self._cache = Cache(workdir.objects.storage)
        self._ran: dict[Key, JobResult] = {}
        self._requested = 0

    def results(self, requests: Sequence[Request]) -> list[VariantResult]:
        """Each is built, cached or failed. The drop rules come later."""
        plans = {id(request.plan): request.plan for request in requests}
        groups = {at: cache_keys.group_key(plan) for at, plan in plans.items()}
        keys = [(groups[id(request.plan)], cache_keys.job_key(request.variant.specialization)) for request in requests]
        hits = self._cached(keys)
        missing: dict[Key, Request] = {}
        for key, request in zip(keys, requests, strict=True):
            if key not in self._ran and not (key in hits and (isinstance(hits[key], Built) or request.may_fail)):
                missing.setdefault(key, request)
        if self._progress and (missing or not self._requested):
            self._progress.planned(self._requested + len(requests), len(self._ran) + len(missing))
        self._requested += len(requests)
        if missing:
            self._run(missing)
        known = self._workdir.results
        for group, results in by_group({key: known[key] for key in keys if key in known}).items():
            self._cache.merge(group, results)
        return [self._result(request, key, hits) for key, request in zip(keys, requests, strict=True)]

    def _cached(self, keys: Sequence[Key]) -> Results:
        segments = {group: self._cache.read(group) for group in {group for group, _ in keys}}
        hits = {(group, job): segments[group][job] for group, job in keys if job in segments[group]}
        intact = self._workdir.objects.intact({hit.digest for hit in hits.values() if isinstance(hit, Built)})
        hits = {key: hit for key, hit in hits.items() if isinstance(hit, Failed) or hit.digest in intact}
        for shared in self._workdir.caches:
            hits |= shared.pull({key for key in keys if key not in hits and key not in self._ran})
        self._workdir.results |= hits
        return hits

    def _run(self, missing: dict[Key, Request]) -> None:
        def store(index: int, result: JobResult) -> JobResult:
            (group, job), request = order[index], missing[order[index]]
            outcome = result.outcome
            if isinstance(outcome, Failed):
                outcome = with_missing_instructions(outcome, result.log, request.variant.target.name)
            elif result.code:
                self._workdir.objects.stage(result.code)
            if isinstance(outcome, Built) or (request.may_fail and outcome.cacheable):
                self._cache.add(group, {job: outcome})
                self._workdir.results[group, job] = outcome
            if isinstance(outcome, Failed):
                outcome = self._logged(request.variant, outcome, result.log)
            return replace(result, outcome=outcome, code=b"", log="")

        history = CompileHistory(
            self._pool, self._workdir.objects, {key: (r.plan, r.variant) for key, r in missing.items()}
        )
        order = history.longest_first()
        tasks = [(missing[key].plan.site, missing[key].job(history.previous(key))) for key in order]
        for index, result in self._runner(tasks, store):
            key, outcome = order[index], result.outcome
            self._ran[key] = result
            self.compiled += result.ran_back_end
            history.note(key, result)
            if self._progress:
                misfit = _misfit(missing[key].plan, outcome) if isinstance(outcome, Built) else None
                self._progress.finished(missing[key].variant, misfit or outcome, result.seconds)
        history.save()

    def _result(self, request: Request, key: Key, hits: Results) -> VariantResult:
        variant, ran = request.variant, self._ran.get(key)
        outcome, seconds = (ran.outcome, ran.seconds) if ran else (hits[key], 0.0)
        if ran:  # An equal variant of another entry took no time of its own.
            self._ran[key] = replace(ran, seconds=0.0)
        if isinstance(outcome, Failed):
            failure = outcome if ran else self._logged(variant, outcome, _CACHED_FAILURE)
            return VariantResult(variant, "failed", None, failure, seconds=seconds)
        if misfit := _misfit(request.plan, outcome):
            usage = show_config(msgspec.structs.asdict(outcome.resources), "\n")
            return VariantResult(variant, "failed", outcome, self._logged(variant, misfit, usage), seconds=seconds)
        return VariantResult(variant, "built" if ran else "cached", outcome, seconds=seconds)

    def _logged(self, variant: PlannedVariant, failure: Failed, output: str) -> Failed:
        printed, kept = split_log(output)
        ir = tuple(self._write(f"logs/{variant.id}.{suffix}", text) for suffix, text in kept.items())
        heading = f"{variant.at}  {variant.name} on {variant.target.name}  {show_config(variant.config)}"
        lines = [heading, f"{failure.kind}: {failure.message}", *(f"IR: {path}" for path in ir), "", printed, ""]
        return replace(failure, log=self._write(f"logs/{variant.id}.log", "\n".join(lines)), ir=ir)

    def _write(self, name: str, text: str) -> str:
        self._workdir.logs.write(name, text.encode(errors="backslashreplace"), durable=False)
        return os.path.join(self._workdir.logs.address, name)


def _misfit(plan: KernelPlan, built: Built) -> Failed | None:
    target = plan.site.target
    exceeded = overruns(built.resources, target, plan.entry.limits)
    if not exceeded:
        return None
    cause = f"over the limit on {' and '.join(dict.fromkeys(overrun.label for overrun in exceeded))}"
    remedy = f"{exceeded[0].remedy}, or exclude this config for {target.name}"
    # The JIT's autotuner skips what the hardware refuses. It knows nothing of the manifest's limits.
    skippable = bool(overruns(built.resources, target, {}))
    return Failed("resources", "\n".join(overrun.message for overrun in exceeded), cause, remedy, skippable=skippable)
