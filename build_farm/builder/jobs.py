"""The outcome of each job: from the build cache, or else from a worker."""

import os
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from build_farm.analysis.limits import overruns
from build_farm.builder import cache_keys
from build_farm.builder.drop_rules import is_final
from build_farm.builder.history import CompileHistory
from build_farm.builder.runner import Attempt, Runner
from build_farm.builder.workdir import WorkDir
from build_farm.model.manifest import CallEntry
from build_farm.model.results import PlannedVariant, Progress
from build_farm.model.values import show_config
from build_farm.model.variants import Built, Failed
from build_farm.planner.plan import KernelPlan
from build_farm.store.cache import Cache, Key, Results, by_group
from build_farm.toolchains.base import Job, PreviousResult
from build_farm.workers.diagnosis import split_log
from build_farm.workers.missing_instructions import with_what_is_lacking
from build_farm.workers.pool import Pool


class Wanted(Struct, frozen=True):
    kernel_plan: KernelPlan
    variant: PlannedVariant
    point: int | None
    # A rule may drop it, so a failure from the cache will do. Any other is compiled again, for a fresh log.
    may_fail: bool


class Outcome(Struct, frozen=True):
    """One that compiles but does not fit has both."""

    built: Built | None
    failure: Failed | None
    fresh: bool
    seconds: float = 0.0


class Outcomes:
    def __init__(self, pool: Pool, workdir: WorkDir, run: Runner, progress: Progress | None) -> None:
        self.compiled = 0
        self._pool = pool
        self._workdir = workdir
        self._objects = workdir.objects
        self._run_jobs = run
        self._progress = progress
        self._cache = Cache(workdir.objects.storage)
        self._ran: dict[Key, Built | Failed] = {}
        self._seconds: dict[Key, float] = {}
        self._asked = 0

    def of(self, wanted: Sequence[Wanted]) -> list[Outcome]:
        kernel_plans = {id(item.kernel_plan): item.kernel_plan for item in wanted}
        groups = {
            at: cache_keys.group_key(f, self._pool.installation(f.site.env, f.kernel.toolchain))
            for at, f in kernel_plans.items()
        }
        keyed = [(groups[id(item.kernel_plan)], cache_keys.job_key(item.variant.specialization)) for item in wanted]
        segments = {group: self._cache.read(group) for group in dict.fromkeys(groups.values())}
        hits = {key: segments[key[0]][key[1]] for key in keyed if key[1] in segments[key[0]]}
        sound = self._objects.sound({hit.digest for hit in hits.values() if isinstance(hit, Built)})
        hits = {key: hit for key, hit in hits.items() if isinstance(hit, Failed) or hit.digest in sound}
        missing = self._missing(zip(keyed, wanted, strict=True), hits)
        for shared in self._workdir.caches:
            hits |= shared.pull(missing.keys())
            missing = self._missing(missing.items(), hits)
        self._workdir.results |= hits
        if self._progress and (missing or not self._asked):
            self._progress.planned(self._asked + len(wanted), len(self._ran) + len(missing))
        self._asked += len(wanted)
        if missing:
            self._run(list(missing.items()))
        known = self._workdir.results
        for group, results in by_group({key: known[key] for key in keyed if key in known}).items():
            self._cache.merge(group, results)
        return [
            self._judged(item, self._ran.get(key) or hits[key], key in self._ran, self._seconds.pop(key, 0.0))
            for key, item in zip(keyed, wanted, strict=True)
        ]

    def _missing(self, wanted: Iterable[tuple[Key, Wanted]], hits: Results) -> dict[Key, Wanted]:
        missing: dict[Key, Wanted] = {}
        for key, item in wanted:
            if key not in self._ran and not (key in hits and (isinstance(hits[key], Built) or item.may_fail)):
                missing.setdefault(key, item)
        return missing

    def _run(self, missing: Sequence[tuple[Key, Wanted]]) -> None:
        def keep(index: int, attempt: Attempt) -> Built | Failed:
            (group, job), item = missing[index]
            outcome = attempt.outcome
            attempts[index] = attempt.ir, attempt.ran_back_end
            if isinstance(outcome, Failed):
                outcome = with_what_is_lacking(outcome, attempt.log, item.variant.target.name)
            elif attempt.code:
                self._objects.stage(attempt.code)
            if kept := _cached(outcome, item):
                self._cache.add(group, {job: kept})
                self._workdir.results[group, job] = kept
            return outcome if isinstance(outcome, Built) else self._logged(item.variant, outcome, attempt.log)

        attempts: dict[int, tuple[str, bool]] = {}
        history = CompileHistory(
            self._pool, self._objects, [(job, i.kernel_plan, i.variant) for (_, job), i in missing]
        )
        missing = [missing[index] for index in history.longest_first()]
        jobs = [
            (item.kernel_plan.site, _job(item, history.earlier(job, item.kernel_plan))) for (_, job), item in missing
        ]
        for index, outcome, seconds in self._run_jobs(jobs, keep):
            key, item = missing[index]
            ir, ran_back_end = attempts.pop(index)
            self._ran[key], self._seconds[key] = outcome, seconds
            # A kernel that the front end rejects never reaches a back end, and a prebuilt one needs none.
            reached = ran_back_end if isinstance(outcome, Built) else outcome.kind != "source"
            self.compiled += reached and item.kernel_plan.kernel.toolchain != "prebuilt"
            history.note(key[1], item.kernel_plan, item.variant, outcome, ir, seconds)
            if self._progress:
                misfit = _misfit(item.kernel_plan, outcome) if isinstance(outcome, Built) else None
                self._progress.finished(item.variant, misfit or outcome, seconds)
        history.keep()

    def _judged(self, item: Wanted, outcome: Built | Failed, fresh: bool, seconds: float) -> Outcome:
        if isinstance(outcome, Failed):
            cached = "This failure is from the build cache; the rebuild command compiles it again."
            return Outcome(None, outcome if fresh else self._logged(item.variant, outcome, cached), fresh, seconds)
        if misfit := _misfit(item.kernel_plan, outcome):
            usage = show_config(msgspec.structs.asdict(outcome.resources), "\n")
            return Outcome(outcome, self._logged(item.variant, misfit, usage), fresh, seconds)
        return Outcome(outcome, None, fresh, seconds)

    def _logged(self, variant: PlannedVariant, failure: Failed, output: str) -> Failed:
        printed, kept = split_log(output)
        ir = tuple(self._write(f"logs/{variant.id}.{suffix}", text) for suffix, text in kept.items())
        heading = f"{variant.at}  {variant.name} on {variant.target.name}  {show_config(variant.config)}"
        lines = [heading, f"{failure.kind}: {failure.message}", *(f"IR: {path}" for path in ir), "", printed, ""]
        return msgspec.structs.replace(failure, log=self._write(f"logs/{variant.id}.log", "\n".join(lines)), ir=ir)

    def _write(self, name: str, text: str) -> str:
        self._workdir.logs.write(name, text.encode(errors="backslashreplace"), durable=False)
        return os.path.join(self._workdir.logs.address, name)


def _cached(outcome: Built | Failed, item: Wanted) -> Built | Failed | None:
    if isinstance(outcome, Built):
        return outcome
    cacheable = item.may_fail and is_final(outcome) and outcome.cacheable
    return msgspec.structs.replace(outcome, log="", ir=()) if cacheable else None


def _job(item: Wanted, earlier: PreviousResult | None) -> Job:
    kernel_plan = item.kernel_plan
    replay = (
        None if item.point is None or not isinstance(kernel_plan.entry, CallEntry) else (kernel_plan.entry, item.point)
    )
    kernel, specialization = kernel_plan.kernel, item.variant.specialization
    return Job(
        kernel_plan.entry.kernel,
        kernel.source,
        specialization,
        kernel_plan.binding.files,
        replay,
        kernel.toolchain,
        earlier,
    )


def _misfit(kernel_plan: KernelPlan, built: Built) -> Failed | None:
    target = kernel_plan.site.target
    found = overruns(built.resources, target, kernel_plan.entry.limits)
    if not found:
        return None
    cause = f"over the limit on {' and '.join(dict.fromkeys(overrun.label for overrun in found))}"
    remedy = f"{found[0].remedy}, or exclude this config for {target.name}"
    # The JIT's autotuner passes over what the hardware refuses. It knows nothing of the manifest's limits.
    return Failed(
        "resources", "\n".join(map(str, found)), cause, remedy, skippable=bool(overruns(built.resources, target, {}))
    )
