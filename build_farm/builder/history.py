"""What this machine's earlier builds say of the jobs to run: how long each takes, and what it came to."""

import math
from collections.abc import Sequence

from build_farm.analysis.variant_counts import ASSUMED_SECONDS
from build_farm.builder import cache_keys
from build_farm.model.arguments import Constant
from build_farm.model.results import PlannedVariant
from build_farm.model.variants import Built, Failed
from build_farm.planner.plan import KernelPlan
from build_farm.store.publish import Objects
from build_farm.toolchains.base import PreviousResult
from build_farm.workers.pool import Pool

_TILE_SIDES = frozenset(2**power for power in range(4, 10))


class CompileHistory:
    def __init__(self, pool: Pool, objects: Objects, jobs: Sequence[tuple[str, KernelPlan, PlannedVariant]]) -> None:
        """Each job comes with its key."""
        self._jobs = jobs
        self._local_cache = pool.local_cache
        kernel_plans = {id(kernel_plan): kernel_plan for _, kernel_plan, _ in jobs}
        self._lineages = {
            at: cache_keys.lineage_key(
                kernel_plan, pool.installation(kernel_plan.site.env, kernel_plan.kernel.toolchain)
            )
            for at, kernel_plan in kernel_plans.items()
        }
        self._old = {lineage: self._local_cache.earlier(lineage) for lineage in set(self._lineages.values())}
        known = filter(None, (self._known(job, kernel_plan) for job, kernel_plan, _ in jobs))
        self._sound = objects.sound({earlier.built.digest for earlier in known})
        self._new: dict[str, dict[str, PreviousResult]] = {}
        self._times: dict[str, list[float]] = {}

    def earlier(self, job: str, kernel_plan: KernelPlan) -> PreviousResult | None:
        """Only if the store still holds its code object."""
        known = self._known(job, kernel_plan)
        return known if known and known.ir and known.built.digest in self._sound else None

    def longest_first(self) -> list[int]:
        """The jobs' indexes. Those of one site stay together, since a worker serves one site."""
        means = self._local_cache.seconds()

        def cost(index: int) -> tuple[float, float, str]:
            job, kernel_plan, variant = self._jobs[index]
            known = self._known(job, kernel_plan)
            # The key shuffles the rest: neighbours tend to share their IR, which helps only one after the other.
            return known.seconds if known else means.get(variant.timing_key, ASSUMED_SECONDS), _tile(variant), job

        order = sorted(range(len(self._jobs)), key=cost, reverse=True)
        sites = [kernel_plan.site for _, kernel_plan, _ in self._jobs]
        rank = {site: rank for rank, site in enumerate(dict.fromkeys(sites[index] for index in order))}
        return sorted(order, key=lambda index: rank[sites[index]])

    def note(
        self,
        job: str,
        kernel_plan: KernelPlan,
        variant: PlannedVariant,
        outcome: Built | Failed,
        ir: str,
        seconds: float,
    ) -> None:
        self._times.setdefault(variant.timing_key, []).append(seconds)
        if isinstance(outcome, Built):
            self._new.setdefault(self._lineages[id(kernel_plan)], {})[job] = PreviousResult(
                ir, outcome, round(seconds, 3)
            )

    def keep(self) -> None:
        self._local_cache.keep_seconds({key: sum(own) / len(own) for key, own in self._times.items()})
        for lineage, jobs in self._new.items():
            self._local_cache.keep_earlier(lineage, jobs)

    def _known(self, job: str, kernel_plan: KernelPlan) -> PreviousResult | None:
        return self._old[self._lineages[id(kernel_plan)]].get(job)


def _tile(variant: PlannedVariant) -> float:
    """A guess at the elements for each wave, with which the code grows, since loops over them are unrolled."""
    values = (item.value for item in variant.specialization.arguments if isinstance(item, Constant))
    waves = variant.specialization.options.get("num_warps")
    sides = (value for value in values if type(value) is int and value in _TILE_SIDES)
    return math.prod(sides) / (waves if type(waves) is int and waves > 0 else 4)
