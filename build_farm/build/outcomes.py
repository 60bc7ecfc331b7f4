"""The outcome of each job: from the build cache, or else from a worker."""

import os
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from build_farm.build import keys
from build_farm.build.diagnosis import split_log
from build_farm.build.dropping import is_final
from build_farm.build.hindsight import Hindsight
from build_farm.build.instructions import with_what_is_lacking
from build_farm.build.planning import Family
from build_farm.build.pool import Pool
from build_farm.build.scheduling import Attempt, Runner
from build_farm.build.workplace import Workplace
from build_farm.model.limits import overruns
from build_farm.model.results import PlannedVariant, Progress
from build_farm.model.values import show_config
from build_farm.model.variants import Built, Failed
from build_farm.store.cache import Cache, Key, Results, by_group
from build_farm.toolchains.contract import Earlier, Job


class Wanted(Struct, frozen=True):
    family: Family
    variant: PlannedVariant
    witness: int | None
    # A rule may drop it, so a failure from the cache will do. Any other is compiled again, for a fresh log.
    may_fail: bool


class Outcome(Struct, frozen=True):
    """One that compiles but does not fit has both."""

    built: Built | None
    failure: Failed | None
    fresh: bool
    seconds: float = 0.0


class Outcomes:
    def __init__(self, pool: Pool, workplace: Workplace, run: Runner, progress: Progress | None) -> None:
        self.compiled = 0
        self._pool = pool
        self._workplace = workplace
        self._objects = workplace.objects
        self._run_jobs = run
        self._progress = progress
        self._cache = Cache(workplace.objects.storage)
        self._ran: dict[Key, Built | Failed] = {}
        self._seconds: dict[Key, float] = {}
        self._asked = 0

    def of(self, wanted: Sequence[Wanted]) -> list[Outcome]:
        families = {id(item.family): item.family for item in wanted}
        groups = {
            at: keys.group_key(f, self._pool.installation(f.site.env, f.kernel.toolchain)) for at, f in families.items()
        }
        keyed = [(groups[id(item.family)], keys.job_key(item.variant.specialization)) for item in wanted]
        segments = {group: self._cache.read(group) for group in dict.fromkeys(groups.values())}
        hits = {key: segments[key[0]][key[1]] for key in keyed if key[1] in segments[key[0]]}
        sound = self._objects.sound({hit.digest for hit in hits.values() if isinstance(hit, Built)})
        hits = {key: hit for key, hit in hits.items() if isinstance(hit, Failed) or hit.digest in sound}
        missing = self._missing(zip(keyed, wanted, strict=True), hits)
        for shared in self._workplace.caches:
            hits |= shared.pull(missing.keys())
            missing = self._missing(missing.items(), hits)
        self._workplace.results |= hits
        if self._progress and (missing or not self._asked):
            self._progress.planned(self._asked + len(wanted), len(self._ran) + len(missing))
        self._asked += len(wanted)
        if missing:
            self._run(list(missing.items()))
        known = self._workplace.results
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
                self._workplace.results[group, job] = kept
            return outcome if isinstance(outcome, Built) else self._logged(item.variant, outcome, attempt.log)

        attempts: dict[int, tuple[str, bool]] = {}
        hindsight = Hindsight(self._pool, self._objects, [(job, i.family, i.variant) for (_, job), i in missing])
        missing = [missing[index] for index in hindsight.longest_first()]
        jobs = [(item.family.site, _job(item, hindsight.earlier(job, item.family))) for (_, job), item in missing]
        for index, outcome, seconds in self._run_jobs(jobs, keep):
            key, item = missing[index]
            ir, ran_back_end = attempts.pop(index)
            self._ran[key], self._seconds[key] = outcome, seconds
            # A kernel that the front end rejects never reaches a back end, and a prebuilt one needs none.
            reached = ran_back_end if isinstance(outcome, Built) else outcome.kind != "source"
            self.compiled += reached and item.family.kernel.toolchain != "prebuilt"
            hindsight.note(key[1], item.family, item.variant, outcome, ir, seconds)
            if self._progress:
                misfit = _misfit(item.family, outcome) if isinstance(outcome, Built) else None
                self._progress.finished(item.variant, misfit or outcome, seconds)
        hindsight.keep()

    def _judged(self, item: Wanted, outcome: Built | Failed, fresh: bool, seconds: float) -> Outcome:
        if isinstance(outcome, Failed):
            cached = "This failure is from the build cache; the rebuild command compiles it again."
            return Outcome(None, outcome if fresh else self._logged(item.variant, outcome, cached), fresh, seconds)
        if misfit := _misfit(item.family, outcome):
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
        self._workplace.logs.write(name, text.encode(errors="backslashreplace"), durable=False)
        return os.path.join(self._workplace.logs.address, name)


def _cached(outcome: Built | Failed, item: Wanted) -> Built | Failed | None:
    if isinstance(outcome, Built):
        return outcome
    lasting = item.may_fail and is_final(outcome) and outcome.lasting
    return msgspec.structs.replace(outcome, log="", ir=()) if lasting else None


def _job(item: Wanted, earlier: Earlier | None) -> Job:
    family = item.family
    replay = None if item.witness is None else (family.entry, item.witness)
    kernel, specialization = family.kernel, item.variant.specialization
    return Job(
        family.entry.kernel, kernel.source, specialization, family.binding.files, replay, kernel.toolchain, earlier
    )


def _misfit(family: Family, built: Built) -> Failed | None:
    target = family.site.target
    found = overruns(built.resources, target, family.entry.limits)
    if not found:
        return None
    cause = f"over the limit on {' and '.join(dict.fromkeys(overrun.label for overrun in found))}"
    remedy = f"{found[0].remedy}, or exclude this config for {target.name}"
    # The JIT's autotuner passes over what the hardware refuses. It knows nothing of the manifest's limits.
    return Failed(
        "resources", "\n".join(map(str, found)), cause, remedy, skippable=bool(overruns(built.resources, target, {}))
    )
