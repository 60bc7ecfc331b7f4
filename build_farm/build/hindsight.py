"""What this machine's earlier builds say of the jobs to run: how long each takes, and what it came to."""

import math
from collections.abc import Sequence

from build_farm.build import keys
from build_farm.build.planning import Family
from build_farm.build.pool import Pool
from build_farm.model.arguments import Constant
from build_farm.model.explanation import ASSUMED_SECONDS
from build_farm.model.results import PlannedVariant
from build_farm.model.variants import Built, Failed
from build_farm.store.objects import Objects
from build_farm.toolchains.contract import Earlier

_TILE_SIDES = frozenset(2**power for power in range(4, 10))


class Hindsight:
    def __init__(self, pool: Pool, objects: Objects, jobs: Sequence[tuple[str, Family, PlannedVariant]]) -> None:
        """Each job comes with its key."""
        self._jobs = jobs
        self._memory = pool.memory
        families = {id(family): family for _, family, _ in jobs}
        self._lineages = {
            at: keys.lineage_key(family, pool.installation(family.site.env, family.kernel.toolchain))
            for at, family in families.items()
        }
        self._old = {lineage: self._memory.earlier(lineage) for lineage in set(self._lineages.values())}
        known = filter(None, (self._known(job, family) for job, family, _ in jobs))
        self._sound = objects.sound({earlier.built.digest for earlier in known})
        self._new: dict[str, dict[str, Earlier]] = {}
        self._times: dict[str, list[float]] = {}

    def earlier(self, job: str, family: Family) -> Earlier | None:
        """Only if the store still holds its code object."""
        known = self._known(job, family)
        return known if known and known.ir and known.built.digest in self._sound else None

    def longest_first(self) -> list[int]:
        """The jobs' indexes. Those of one site stay together, since a worker serves one site."""
        means = self._memory.seconds()

        def cost(index: int) -> tuple[float, float, str]:
            job, family, variant = self._jobs[index]
            known = self._known(job, family)
            # The key shuffles the rest: neighbours tend to share their IR, which helps only one after the other.
            return known.seconds if known else means.get(variant.timing_key, ASSUMED_SECONDS), _tile(variant), job

        order = sorted(range(len(self._jobs)), key=cost, reverse=True)
        sites = [family.site for _, family, _ in self._jobs]
        rank = {site: rank for rank, site in enumerate(dict.fromkeys(sites[index] for index in order))}
        return sorted(order, key=lambda index: rank[sites[index]])

    def note(
        self, job: str, family: Family, variant: PlannedVariant, outcome: Built | Failed, ir: str, seconds: float
    ) -> None:
        self._times.setdefault(variant.timing_key, []).append(seconds)
        if isinstance(outcome, Built):
            self._new.setdefault(self._lineages[id(family)], {})[job] = Earlier(ir, outcome, round(seconds, 3))

    def keep(self) -> None:
        self._memory.keep_seconds({key: sum(own) / len(own) for key, own in self._times.items()})
        for lineage, jobs in self._new.items():
            self._memory.keep_earlier(lineage, jobs)

    def _known(self, job: str, family: Family) -> Earlier | None:
        return self._old[self._lineages[id(family)]].get(job)


def _tile(variant: PlannedVariant) -> float:
    """A guess at the elements for each wave, with which the code grows, since loops over them are unrolled."""
    values = (item.value for item in variant.specialization.arguments if isinstance(item, Constant))
    waves = variant.specialization.options.get("num_warps")
    sides = (value for value in values if type(value) is int and value in _TILE_SIDES)
    return math.prod(sides) / (waves if type(waves) is int and waves > 0 else 4)
