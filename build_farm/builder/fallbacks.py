"""A result for every planned variant: built, failed, or dropped under one of the manifest's rules."""

from collections.abc import Sequence

from msgspec.structs import replace

from build_farm.builder import drop_rules
from build_farm.builder.jobs import Outcome, Outcomes, Wanted
from build_farm.model.results import PlannedVariant, Status, VariantResult
from build_farm.model.values import show_config
from build_farm.planner.plan import KernelPlan, planned
from build_farm.toolchains.base import Bound

Slot = tuple[int, int]


def compile_all(
    kernel_plans: Sequence[KernelPlan], outcomes: Outcomes, *, afresh: bool, whole: bool
) -> list[list[VariantResult]]:
    """For each family its variants' results, in order, and then those of the fallbacks that were taken.

    `afresh` takes no failure from the cache. Unless the families are `whole`, another config of an @autotune may
    be built elsewhere.
    """
    slots = [(f, at) for f, kernel_plan in enumerate(kernel_plans) for at in range(len(kernel_plan.variants))]

    def wanted(kernel_plan: KernelPlan, at: int) -> Wanted:
        bound = kernel_plan.bounds[at]
        may_fail = bound.optional or bool(bound.fallbacks) or _is_known(kernel_plan, kernel_plan.variants[at])
        return Wanted(kernel_plan, kernel_plan.variants[at], bound.point, may_fail and not afresh)

    first = dict(zip(slots, outcomes.of([wanted(kernel_plans[f], at) for f, at in slots]), strict=True))
    substitutes, tried = _fall_back(kernel_plans, first, outcomes)
    results = []
    for f, kernel_plan in enumerate(kernel_plans):
        bounds = list(enumerate(kernel_plan.bounds))
        fine = [bound for at, bound in bounds if not whole or not first[f, at].failure or (f, at) in substitutes]
        surviving = {group for bound in fine for group in bound.groups}
        own = [
            _result(kernel_plan, at, first[f, at], substitutes.get((f, at)), tried.get((f, at), []), surviving)
            for at, _ in bounds
        ]
        listed = {variant.id for variant in kernel_plan.variants}
        taken = (substitutes[f, at] for at, _ in bounds if (f, at) in substitutes)
        results.append(own + list({r.variant.id: r for r in taken if r.variant.id not in listed}.values()))
    return results


def _fall_back(
    kernel_plans: Sequence[KernelPlan], first: dict[Slot, Outcome], outcomes: Outcomes
) -> tuple[dict[Slot, VariantResult], dict[Slot, list[str]]]:
    """Each failed variant's first fallback that builds, and why those before it did not."""
    substitutes: dict[Slot, VariantResult] = {}
    tried: dict[Slot, list[str]] = {}
    waiting = {
        (f, at): list(kernel_plans[f].bounds[at].fallbacks)
        for (f, at), outcome in first.items()
        if outcome.failure and drop_rules.is_final(outcome.failure)
    }
    while waiting := {slot: rest for slot, rest in waiting.items() if rest and slot not in substitutes}:
        wanted = [_fallback(kernel_plans[f], rest.pop(0)) for (f, _), rest in waiting.items()]
        for slot, item, outcome in zip(waiting, wanted, outcomes.of(wanted), strict=True):
            if outcome.failure is None:
                substitutes[slot] = _plain(item.variant, outcome)
                continue
            reason = outcome.failure.message.partition("\n")[0]
            tried.setdefault(slot, []).append(f"the fallback {show_config(item.variant.config)} fails too: {reason}")
            if not drop_rules.is_final(outcome.failure):
                # On a faster machine this one would be taken, and a release must not depend on the machine.
                first[slot], waiting[slot] = outcome, []
    return substitutes, tried


def _fallback(kernel_plan: KernelPlan, bound: Bound) -> Wanted:
    variant = planned(kernel_plan.manifest, kernel_plan.entry, kernel_plan.site.target, kernel_plan.kernel, bound)
    return Wanted(kernel_plan, variant, bound.point, True)


def _is_known(kernel_plan: KernelPlan, variant: PlannedVariant) -> bool:
    if not kernel_plan.entry.known_failures:
        return False
    own = {"target": variant.target.name, "kernel": variant.kernel.name}
    values = variant.specialization.settings(variant.kernel) | own
    return any(rule.matches(values) for rule in kernel_plan.entry.known_failures)


def _plain(variant: PlannedVariant, outcome: Outcome) -> VariantResult:
    status: Status = "failed" if outcome.failure else "built" if outcome.fresh else "cached"
    return VariantResult(variant, status, outcome.built, outcome.failure, seconds=outcome.seconds)


def _result(
    kernel_plan: KernelPlan,
    at: int,
    outcome: Outcome,
    substitute: VariantResult | None,
    tried: list[str],
    surviving: set[int],
) -> VariantResult:
    variant, bound, failure = kernel_plan.variants[at], kernel_plan.bounds[at], outcome.failure
    result = _plain(variant, outcome)
    if failure is None:
        return result
    if substitute:
        return replace(result, status="dropped", dropped_by="fallbacks", substitute=substitute.variant)
    if rule := drop_rules.rule_for(bound, failure, known=_is_known(kernel_plan, variant), surviving_groups=surviving):
        return replace(result, status="dropped", dropped_by=rule)
    if bound.optional and failure.skippable:
        tried = [*tried, "no config of this @autotune is left for such a launch"]
    return replace(result, failure=replace(failure, message="\n".join([failure.message, *tried])))
