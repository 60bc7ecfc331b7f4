"""`plan`'s advice: asks the front end whether a constexpr that multiplies the variants could be dynamic."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from build_farm.analysis.coverage import dynamic_savings
from build_farm.builder import cache_keys
from build_farm.builder.jobs import Request
from build_farm.builder.options import JobLimits
from build_farm.builder.runner import Task, run_locally
from build_farm.model.arguments import Constant, dynamic_type
from build_farm.model.encoding import fingerprint
from build_farm.model.results import PlannedVariant
from build_farm.model.variants import Failed
from build_farm.planner.plan import KernelPlan
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers.pool import Pool

# A constexpr may be needed at compile time in some configs only, so several are tried.
_MOST_PROBES = 3


def could_be_dynamic(plans: Sequence[KernelPlan], pool: Pool, limits: JobLimits) -> list[dict[str, int]]:
    """For each plan and each such constexpr, how many variants would be left."""
    candidates = [list(_candidates(plan)) for plan in plans]
    tasks = {key: task for of_plan in candidates for _, _, probes in of_plan for key, task in probes.items()}
    accepted = pool.local_cache.probes() if tasks else {}
    if keys := [key for key in tasks if key not in accepted]:
        learned = {}
        for at, result in run_locally(pool, limits, [tasks[key] for key in keys], lambda _, result: result):
            accepted[keys[at]] = is_accepted = bool(result.outcome.ir_digest)
            if is_accepted or (isinstance(result.outcome, Failed) and result.outcome.cacheable):
                learned[keys[at]] = is_accepted
        pool.local_cache.keep_probes(learned)
    return [{name: left for name, left, probes in items if all(map(accepted.get, probes))} for items in candidates]


def _candidates(plan: KernelPlan) -> Iterator[tuple[str, int, dict[str, Task]]]:
    if plan.entry.kind == "op" or not toolchain_named(plan.kernel.toolchain).generalizes:
        return
    for position, left in dynamic_savings(plan.kernel, [variant.specialization for variant in plan.variants]).items():
        probes = [_as_dynamic(plan.variants[at], position) for at in left[:: -(len(left) // -_MOST_PROBES)]]
        jobs = [replace(Request(plan, variant).job(None), mode="check") for variant in probes]
        keys = [fingerprint(cache_keys.group_key(plan), job.specialization.key) for job in jobs]
        yield (
            plan.kernel.parameters[position].name,
            len(left),
            {k: (plan.site, j) for k, j in zip(keys, jobs, strict=True)},
        )


def _as_dynamic(variant: PlannedVariant, position: int) -> PlannedVariant:
    arguments = list(variant.specialization.arguments)
    constant = arguments[position]
    assert isinstance(constant, Constant)
    arguments[position] = dynamic_type(range(constant.value, constant.value + 1))
    return replace(variant, specialization=replace(variant.specialization, arguments=tuple(arguments)))
