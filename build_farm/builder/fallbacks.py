"""The rules under which a failed variant is dropped: `fallbacks`, `known_failures`, `@autotune` and `generalize`.

A failure that is not `cacheable` may be the machine's, so no rule drops it.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from build_farm.analysis.coverage import coverage_of, without_assumptions
from build_farm.builder.jobs import Jobs, Request
from build_farm.model.errors import Problem, listing
from build_farm.model.results import PlannedVariant, VariantResult
from build_farm.model.values import show_config
from build_farm.planner.plan import KernelPlan, planned
from build_farm.toolchains.base import Bound


def compile_all(plans: Sequence[KernelPlan], jobs: Jobs, *, afresh: bool, whole: bool) -> list[list[VariantResult]]:
    """For each plan, its variants' results in order, and then those of the fallbacks that were taken.

    `afresh` takes no failure from the cache. Unless the plans are `whole`, another shard may build another config
    of an @autotune.
    """
    wanted = [(plan, *pair) for plan in plans for pair in zip(plan.bounds, plan.variants, strict=True)]
    requests = [
        Request(
            plan,
            variant,
            not afresh
            and (bound.optional or bool(bound.fallbacks or bound.origin.general) or _is_known(plan, variant)),
        )
        for plan, bound, variant in wanted
    ]
    results = jobs.results(requests)
    substitutes = _fall_back([(plan, bound) for plan, bound, _ in wanted], results, jobs)
    by_plan, start = [], 0
    for plan in plans:
        items = list(enumerate(plan.bounds, start))
        start += len(items)
        served = {group for at, bound in items if not whole or results[at].status != "failed" for group in bound.groups}
        listed = {variant.id for variant in plan.variants}
        taken = {substitutes[at].variant.id: substitutes[at] for at, _ in items if at in substitutes}
        ruled = [_with_rules(plan, bound, results[at], served) for at, bound in items]
        by_plan.append(ruled + [result for id_, result in taken.items() if id_ not in listed])
    return by_plan


def lost_generality(plan: KernelPlan, results: Sequence[VariantResult]) -> Iterator[Problem]:
    """Warn of each config that builds, but not in the variant that assumes nothing."""
    dropped = [result for result in results if result.dropped_by and result.variant.origin.general == "none"]
    built = [result.variant.specialization for result in results if not result.failure] if dropped else []
    for result in dropped:
        variant = result.variant
        alike = [item for item in built if without_assumptions(plan.kernel, item).key == variant.specialization.key]
        if alike and result.failure:
            names = listing(f"`{name}`" for name in coverage_of((plan.kernel, item) for item in alike).assumed)
            cause = (
                f"the general variant of {plan.kernel.name} on {variant.target.name} with "
                f"{show_config(variant.config) or 'no config'} fails ({result.failure.cause}), so a launch can miss "
                f"with another alignment, size or value of {names}"
            )
            yield Problem.of("not-covered", variant.at, cause, "list or trace all such launches", name=variant.name)


def _fall_back(
    wanted: Sequence[tuple[KernelPlan, Bound]], results: list[VariantResult], jobs: Jobs
) -> dict[int, VariantResult]:
    """Find each failed variant's first fallback that builds, and update its result."""
    substitutes: dict[int, VariantResult] = {}
    notes: dict[int, list[str]] = {}
    waiting = {at: list(wanted[at][1].fallbacks) for at, r in enumerate(results) if r.failure and r.failure.cacheable}
    while waiting := {at: rest for at, rest in waiting.items() if rest and at not in substitutes}:
        requests = [_request(wanted[at][0], rest.pop(0)) for at, rest in waiting.items()]
        for at, result in zip(waiting, jobs.results(requests), strict=True):
            if result.failure is None:
                substitutes[at] = result
                results[at] = replace(results[at], status="dropped", dropped_by="fallbacks", substitute=result.variant)
                continue
            reason = result.failure.message.partition("\n")[0]
            notes.setdefault(at, []).append(f"the fallback {show_config(result.variant.config)} fails too: {reason}")
            if not result.failure.cacheable:
                # Another machine would take this one, and a release must not depend on the machine.
                results[at], waiting[at] = replace(result, variant=results[at].variant), []
    for at in notes.keys() - substitutes.keys():
        results[at] = _with_notes(results[at], *notes[at])
    return substitutes


def _request(plan: KernelPlan, fallback: Bound) -> Request:
    return Request(plan, planned(plan.manifest, plan.site.target, plan.kernel, fallback), True)


def _is_known(plan: KernelPlan, variant: PlannedVariant) -> bool:
    if not plan.entry.known_failures:
        return False
    values = variant.specialization.settings(variant.kernel) | {
        "target": variant.target.name,
        "kernel": variant.kernel.name,
    }
    return any(rule.matches(values) for rule in plan.entry.known_failures)


def _with_rules(plan: KernelPlan, bound: Bound, result: VariantResult, served: set[int]) -> VariantResult:
    """`served` are the autotuned launches for which some config is left."""
    if result.status != "failed" or not (result.failure and result.failure.cacheable):
        return result
    if bound.origin.general:
        return replace(result, status="dropped", dropped_by="generalize")
    if _is_known(plan, result.variant):
        return replace(result, status="dropped", dropped_by="known_failures")
    if not (bound.optional and result.failure.skippable):
        return result
    if served.issuperset(bound.groups):
        return replace(result, status="dropped", dropped_by="autotune")
    return _with_notes(result, "no config of this @autotune is left for such a launch")


def _with_notes(result: VariantResult, *notes: str) -> VariantResult:
    assert result.failure is not None
    return replace(result, failure=replace(result.failure, message="\n".join([result.failure.message, *notes])))
