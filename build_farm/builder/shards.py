"""From built variants to the shards of a release. Nothing here may depend on order, paths or time."""

import os
from collections.abc import Iterable, Iterator, Sequence

from build_farm.model.encoding import canonical, fingerprint
from build_farm.model.errors import Problem
from build_farm.model.manifest import CallEntry
from build_farm.model.release import RELEASE_FORMAT, Dropped, HostCall, Shard, Variant
from build_farm.model.results import PlannedVariant, VariantResult
from build_farm.planner.plan import KernelPlan

PlanResults = tuple[KernelPlan, Sequence[VariantResult]]


def conflicts(built: Iterable[PlanResults]) -> Iterator[Problem]:
    """Two code objects for one launch. Serving could only guess which of them the program means."""
    first: dict[object, VariantResult] = {}
    for plan, results in built:
        for result in results:
            if result.built and not result.failure:
                variant = result.variant
                # Where the identity has gaps, serving compares the IR, which tells the shards of two `env`s apart.
                keys = [plan.site.env, result.built.ir_digest if plan.binding.gaps else None]
                kernel = (variant.release, variant.target.name, variant.kernel.module, variant.kernel.source)
                for other in (first.setdefault((kernel, variant.specialization.key, key), result) for key in keys):
                    if other.built and other.built.digest != result.built.digest:
                        yield _conflict(plan, other.variant, variant)


def _conflict(plan: KernelPlan, first: PlannedVariant, second: PlannedVariant) -> Problem:
    cause = (
        f"`{first.name}` ({first.at}) and `{second.name}` give different code for one variant of "
        f"{second.kernel.name} on {second.target.name}, and no setting or constant tells the two apart"
    )
    remedy = "give both the same `env` and `setup`, or put them in different manifests"
    return Problem.of("conflict", plan.entry.at, cause, remedy, name=second.name, other=first.name)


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
    proofs = {plan.proof.op.key: plan.proof for plan, _ in members if plan.proof}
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
        {
            entry.name: _host_call(entry)
            for plan, _ in members
            if isinstance(entry := plan.entry, CallEntry) and not os.path.isabs(entry.kernel)
        },
        min(filter(None, (plan.binding.tuner for plan, _ in members)), key=canonical, default=None),
    )


def _host_call(entry: CallEntry) -> HostCall:
    return HostCall(entry.kernel, entry.call, tuple(setting.value for setting in entry.setup), entry.native_ops)


def _variant(results: list[VariantResult]) -> Variant:
    """Several entries may ask for the same thing."""
    first, *_ = ordered = sorted(results, key=lambda result: result.variant.name)
    assert first.built is not None
    return Variant(
        first.variant.specialization, first.built.stored(), tuple(result.variant.origin for result in ordered)
    )
