"""The result of each planned variant: from the build cache, or else from a worker."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.analysis.limits import overruns
from build_farm.builder import cache_keys
from build_farm.builder.cache_keys import JobKey
from build_farm.builder.history import CompileHistory
from build_farm.builder.runner import Runner
from build_farm.builder.workdir import WorkDir
from build_farm.elf import InvalidObjectError, target_in
from build_farm.model.abi import HostFiles
from build_farm.model.manifest import CallEntry, CaptureEntry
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
    # A rule may drop it, so a failure from the cache will do. Any other is compiled again, for a fresh log.
    may_fail: bool = False

    def job(self, previous: Built | Failed | None) -> Job:
        entry, kernel, point = self.plan.entry, self.plan.kernel, self.variant.origin.point
        replay = (entry, point) if isinstance(entry, CallEntry) and point is not None else None
        capture = entry if isinstance(entry, CaptureEntry) else None
        what = (kernel.toolchain, entry.kernel, kernel.source, self.variant.specialization, self.plan.binding.files)
        return Job(
            *what,
            replay,
            self.plan.scope,
            previous,
            may_fail=self.may_fail,
            context=self.plan.binding.context,
            capture=capture,
        )


# Each job to run, with the outcome that it may confirm.
Pending = dict[JobKey, tuple[Request, Built | Failed | None]]


class Jobs:
    """The cache's key only finds a candidate. It is used if the front end gives the IR that it was compiled from.

    The local cache remembers such a check for as long as no input of the front end changes.
    """

    def __init__(self, pool: Pool, workdir: WorkDir, runner: Runner, progress: Progress | None, reused: int) -> None:
        """`reused` counts the build's other variants, for its progress."""
        self.compiled = 0
        self._pool = pool
        self._workdir = workdir
        self._runner = runner
        self._progress = progress
        self._cache = Cache(workdir.objects.storage)
        self._verified = cache(pool.local_cache.verified)
        self._done: dict[JobKey, JobResult] = {}
        # Those of them that did not come from the cache.
        self._fresh: set[JobKey] = set()
        self._requested, self._to_compile, self._is_announced = reused, 0, False
        # By the plan's identity.
        self._keys: dict[int, set[JobKey]] = {}

    def results(self, requests: Sequence[Request]) -> list[VariantResult]:
        """Each is built, cached or failed. The drop rules come later."""
        plans = {id(request.plan): request.plan for request in requests}
        groups = {at: cache_keys.group_key(plan) for at, plan in plans.items()}
        keys = [(groups[id(r.plan)], cache_keys.job_key(r.variant.specialization), r.plan.scope) for r in requests]
        new: dict[JobKey, Request] = {}
        for key, request in zip(keys, requests, strict=True):
            self._keys.setdefault(id(request.plan), set()).add(key)
            if key not in self._done and (key not in new or not request.may_fail):
                new[key] = request
        hits, pending = self._cached({key[:2] for key in new}), {}
        for key, request in new.items():
            hit = hits.get(key[:2])
            if isinstance(hit, Failed) and not request.may_fail:
                hit = None
            if hit and _label(key, hit) in self._verified(key[2]).outcomes:
                self._done[key] = JobResult(hit)
                self._workdir.results[key[:2]] = hit
            else:
                pending[key] = request, hit if hit and self._is_for_target(hit, request) else None
        self._requested += len(requests)
        if (missing := len({key[:2] for key, (_, hit) in pending.items() if hit is None})) or not self._is_announced:
            self._announce(missing)
        # Where several scopes need one job, the first compiles it, and the others only check its IR.
        firsts = {key[:2]: key for key in reversed(pending)}
        self._run({key: item for key, item in pending.items() if item[1] or firsts[key[:2]] == key})
        rest = {key: request for key, (request, _) in pending.items() if key not in self._done}
        shared = {key: self._done[firsts[key[:2]]].outcome for key in rest}
        self._run({key: (rest[key], hit if isinstance(hit, Built) else None) for key, hit in shared.items()}, set(rest))
        known = self._workdir.results
        for group, results in by_group({key[:2]: known[key[:2]] for key in new if key[:2] in known}).items():
            self._cache.merge(group, results)
        return [self._result(request, key) for key, request in zip(keys, requests, strict=True)]

    def keys_of(self, plan: KernelPlan) -> set[Key]:
        """The build cache's key of each job of the plan, its fallbacks included."""
        return {key[:2] for key in self._keys[id(plan)]}

    def inputs_of(self, plan: KernelPlan) -> dict[str, str] | None:
        """The state of each file that the plan's front ends used. None if they used more than files."""
        return self._verified(plan.scope).inputs

    def has_new_failure(self, plan: KernelPlan) -> bool:
        return any(isinstance(self._done[key].outcome, Failed) for key in self._keys[id(plan)] & self._fresh)

    def _cached(self, keys: Collection[Key]) -> Results:
        segments = {group: self._cache.read(group) for group in {group for group, _ in keys}}
        hits = {(group, job): segments[group][job] for group, job in sorted(keys) if job in segments[group]}
        intact = self._workdir.objects.intact({d for hit in hits.values() if isinstance(hit, Built) for d in hit.blobs})
        hits = {key: hit for key, hit in hits.items() if isinstance(hit, Failed) or intact.issuperset(hit.blobs)}
        for shared in self._workdir.caches:
            hits |= shared.pull({key for key in keys if key not in hits})
        return hits

    def _is_for_target(self, hit: Built | Failed, request: Request) -> bool:
        with suppress(InvalidObjectError):
            return (
                isinstance(hit, Failed)
                or hit.host_code == "files"
                or target_in(self._workdir.objects.read(hit.digest)) == request.variant.target.name
            )
        return False

    def _announce(self, compiles: int) -> None:
        self._to_compile += compiles
        self._is_announced = True
        if self._progress:
            self._progress.planned(self._requested, self._to_compile)

    def _run(self, pending: Pending, repeats: Collection[JobKey] = ()) -> None:
        """`repeats` were not in the cache, and are not among the compiles that were announced."""
        if not pending:
            return

        def store(index: int, result: JobResult) -> JobResult:
            key, outcome = order[index], result.outcome
            request, hit = pending[key]
            for blob in (result.code, *result.files) if result.code else ():
                self._workdir.objects.stage(blob)
            if isinstance(outcome, Failed) and outcome != hit:
                outcome = with_missing_instructions(outcome, result.log, request.variant.target.name)
            if isinstance(outcome, Built) or (request.may_fail and outcome.cacheable):
                if outcome != hit:
                    self._cache.add(key[0], {key[1]: outcome})
                self._workdir.results[key[:2]] = outcome
            if isinstance(outcome, Failed) and outcome != hit:
                outcome = self._logged(request.variant, outcome, result.log)
            return replace(result, outcome=outcome, code=b"", files=(), log="")

        jobs = {key: (request.plan, request.variant) for key, (request, _) in pending.items()}
        history = CompileHistory(self._pool, self._workdir.objects, jobs)
        order = history.longest_first()
        tasks = [(jobs[key][0].site, pending[key][0].job(pending[key][1] or history.previous(key))) for key in order]
        for index, result in self._runner(tasks, store):
            key, outcome = order[index], result.outcome
            (request, hit), self._done[key] = pending[key], replace(result, inputs=None)
            self._verified(key[2]).add(_label(key, outcome), result.inputs)
            if outcome != hit or key in repeats:
                self._fresh.add(key)
            if outcome == hit:
                continue
            self.compiled += result.ran_back_end
            history.note(key, result)
            if hit or key in repeats:
                self._announce(1)
            if self._progress:
                misfit = _misfit(request.plan, outcome) if isinstance(outcome, Built) else None
                self._progress.finished(request.variant, misfit or outcome, result.seconds)
        history.save()
        for scope in {key[2] for key in pending}:
            self._pool.local_cache.keep_verified(scope, self._verified(scope))

    def _result(self, request: Request, key: JobKey) -> VariantResult:
        variant, outcome, is_fresh = request.variant, self._done[key].outcome, key in self._fresh
        seconds = self._done[key].seconds if is_fresh else 0.0
        if seconds:  # An equal variant of another entry took no time of its own.
            self._done[key] = JobResult(outcome)
        if isinstance(outcome, Failed):
            failure = outcome if is_fresh else self._logged(variant, outcome, _CACHED_FAILURE)
            return VariantResult(variant, "failed", None, failure, seconds=seconds)
        if misfit := _misfit(request.plan, outcome):
            usage = show_config(msgspec.structs.asdict(outcome.resources), "\n")
            return VariantResult(variant, "failed", outcome, self._logged(variant, misfit, usage), seconds=seconds)
        return VariantResult(variant, "built" if is_fresh else "cached", outcome, seconds=seconds)

    def _logged(self, variant: PlannedVariant, failure: Failed, output: str) -> Failed:
        printed, kept = split_log(output)
        ir = tuple(self._write(f"logs/{variant.id}.{suffix}", text) for suffix, text in kept.items())
        heading = f"{variant.at}  {variant.name} on {variant.target.name}  {show_config(variant.config)}"
        lines = [heading, f"{failure.kind}: {failure.message}", *(f"IR: {path}" for path in ir), "", printed, ""]
        return replace(failure, log=self._write(f"logs/{variant.id}.log", "\n".join(lines)), ir=ir)

    def _write(self, name: str, text: str) -> str:
        self._workdir.logs.write(name, text.encode(errors="backslashreplace"), durable=False)
        return os.path.join(self._workdir.logs.address, name)


def _label(key: JobKey, outcome: Built | Failed) -> str:
    """Name one outcome of one job, within a scope."""
    return (
        key[0][-16:]
        + key[1]
        + outcome.ir_digest
        + (outcome.digest[-16:] if isinstance(outcome, Built) else outcome.kind)
    )


def _misfit(plan: KernelPlan, built: Built) -> Failed | None:
    target = plan.site.target
    exceeded = overruns(built.resources, target, plan.entry.limits)
    if not exceeded:
        return None
    cause = f"over the limit on {' and '.join(dict.fromkeys(overrun.label for overrun in exceeded))}"
    remedy = f"{exceeded[0].remedy}, or exclude this config for {target.name}"
    # The JIT's autotuner skips what the hardware refuses. It knows nothing of the manifest's limits.
    skippable = bool(overruns(built.resources, target, {}))
    lines = [overrun.message for overrun in exceeded]
    if isinstance(built.launch, HostFiles) and (capture := built.launch.capture):
        lines = [f"{overrun.message} ({capture.peaks[overrun.resource]})" for overrun in exceeded]
        remedy = "change that kernel, or the entry's `limits`"
    return Failed("resources", "\n".join(lines), cause, remedy, skippable=skippable)
