"""The history of the jobs to run on this machine: how long each took, and what it built."""

import math
from collections.abc import Mapping

from build_farm.analysis.variant_counts import ASSUMED_SECONDS
from build_farm.builder import cache_keys
from build_farm.builder.cache_keys import JobKey
from build_farm.model.arguments import Constant
from build_farm.model.results import PlannedVariant
from build_farm.model.variants import Built
from build_farm.planner.plan import KernelPlan
from build_farm.store.publish import Objects
from build_farm.toolchains.base import JobResult
from build_farm.workers.pool import Pool

_TILE_SIDES = frozenset(2**power for power in range(4, 10))


class CompileHistory:
    def __init__(self, pool: Pool, objects: Objects, jobs: Mapping[JobKey, tuple[KernelPlan, PlannedVariant]]) -> None:
        self._jobs = jobs
        self._local_cache = pool.local_cache
        plans = {id(plan): plan for plan, _ in jobs.values()}
        self._lineages = {at: cache_keys.lineage_key(plan) for at, plan in plans.items()}
        stored = {lineage: self._local_cache.history(lineage) for lineage in set(self._lineages.values())}
        self._last = {key: result for key in jobs if (result := stored[self._lineage(key)].get(key[1]))}
        self._intact = objects.intact(
            {d for r in self._last.values() if isinstance(r.outcome, Built) for d in r.outcome.blobs}
        )
        self._new: dict[str, dict[str, JobResult]] = {}
        self._times: dict[str, list[float]] = {}

    def previous(self, key: JobKey) -> Built | None:
        """What the job built before its kernel was edited, if the store still holds that code object."""
        outcome = self._last[key].outcome if key in self._last else None
        return outcome if isinstance(outcome, Built) and self._intact.issuperset(outcome.blobs) else None

    def longest_first(self) -> list[JobKey]:
        """Order the jobs. Those of one scope stay together, since a worker serves only one."""
        means = self._local_cache.seconds()

        def cost(key: JobKey) -> tuple[float, float, str]:
            variant = self._jobs[key][1]
            seconds = self._last[key].seconds if key in self._last else means.get(variant.timing_key, ASSUMED_SECONDS)
            # The key shuffles the rest: neighbours tend to share their IR, which helps only one after the other.
            return seconds, _tile(variant), key[1]

        batches: dict[object, list[JobKey]] = {}
        for key in sorted(self._jobs, key=cost, reverse=True):
            batches.setdefault((key[2], *self._jobs[key][1].specialization.knobs.items()), []).append(key)
        return [key for batch in batches.values() for key in batch]

    def note(self, key: JobKey, result: JobResult) -> None:
        self._times.setdefault(self._jobs[key][1].timing_key, []).append(result.seconds)
        if isinstance(result.outcome, Built):
            kept = JobResult(result.outcome, seconds=round(result.seconds, 3))
            self._new.setdefault(self._lineage(key), {})[key[1]] = kept

    def save(self) -> None:
        self._local_cache.keep_seconds({key: sum(times) / len(times) for key, times in self._times.items()})
        for lineage, jobs in self._new.items():
            self._local_cache.keep_history(lineage, jobs)

    def _lineage(self, key: JobKey) -> str:
        return self._lineages[id(self._jobs[key][0])]


def _tile(variant: PlannedVariant) -> float:
    """A guess at the elements for each wave, with which the code grows, since loops over them are unrolled."""
    values = (item.value for item in variant.specialization.arguments if isinstance(item, Constant))
    waves = variant.specialization.options.get("num_warps")
    sides = (value for value in values if type(value) is int and value in _TILE_SIDES)
    return math.prod(sides) / (waves if type(waves) is int and waves > 0 else 4)
