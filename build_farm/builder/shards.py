"""From built variants to the shards of a release. Nothing here may depend on order, paths or time."""

from collections.abc import Iterable, Sequence

from build_farm.model.encoding import canonical, fingerprint
from build_farm.model.release import RELEASE_FORMAT, Dropped, Shard, Variant
from build_farm.model.results import VariantResult
from build_farm.planner.plan import KernelPlan

PlanResults = tuple[KernelPlan, Sequence[VariantResult]]


def shards_of(built: Iterable[PlanResults]) -> list[Shard]:
    grouped: dict[str, list[PlanResults]] = {}
    for plan, results in built:
        key = canonical((plan.site.target.name, plan.kernel, plan.site.env))
        grouped.setdefault(key, []).append((plan, results))
    return list(map(_shard, grouped.values()))


def _shard(members: Sequence[PlanResults]) -> Shard:
    same: dict[str, list[VariantResult]] = {}
    dropped = []
    for result in (result for _, results in members for result in results):
        variant, substitute = result.variant, result.substitute.specialization if result.substitute else None
        if result.failure and result.dropped_by:
            what = (variant.id, variant.specialization, variant.origin)
            dropped.append(Dropped(*what, result.failure.kind, result.dropped_by, substitute))
        else:
            same.setdefault(variant.specialization.key, []).append(result)
    winners = {canonical(winner): winner for plan, _ in members for winner in plan.binding.winners}
    first = members[0][0]
    places = {key: at for at, key in enumerate(sorted(same))}
    proofs = {plan.proof.op.name: plan.proof for plan, _ in members if plan.proof}
    return Shard(
        RELEASE_FORMAT,
        first.site.target.name,
        first.kernel,
        fingerprint(first.site.env),
        tuple(_variant(same[key]) for key in places),
        # The runtime takes the first that matches, so those with more conditions come first.
        tuple(winners[key] for key in sorted(winners, key=lambda key: (-len(winners[key].when), key))),
        tuple(sorted(dropped, key=lambda item: item.id)),
        {name: op for name, proof in proofs.items() if (op := proof.stored(places))},
    )


def _variant(results: list[VariantResult]) -> Variant:
    """Several entries may ask for the same thing."""
    first, *_ = ordered = sorted(results, key=lambda result: result.variant.name)
    assert first.built is not None
    return Variant(first.variant.specialization, first.built, tuple(result.variant.origin for result in ordered))
