"""From built variants to the shards of a release. Nothing here may depend on order, paths or time."""

from collections.abc import Iterable, Sequence

from msgspec import to_builtins

from build_farm.build.planning import Family
from build_farm.model.encoding import canonical, fingerprint
from build_farm.model.release import FORMAT, Dropped, Shard, Variant
from build_farm.model.results import VariantResult


def shards_of(families: Iterable[tuple[Family, Sequence[VariantResult]]]) -> list[Shard]:
    grouped: dict[str, list[tuple[Family, Sequence[VariantResult]]]] = {}
    for family, results in families:
        key = canonical((family.site.target.name, family.kernel, family.site.env))
        grouped.setdefault(key, []).append((family, results))
    return list(map(_shard, grouped.values()))


def _shard(members: Sequence[tuple[Family, Sequence[VariantResult]]]) -> Shard:
    same: dict[str, list[VariantResult]] = {}
    dropped = []
    for result in (result for _, results in members for result in results):
        variant, substitute = result.variant, result.substitute.specialization if result.substitute else None
        if result.failure and result.dropped_by:
            what = (variant.id, variant.specialization, variant.origin)
            dropped.append(Dropped(*what, result.failure.kind, result.dropped_by, substitute))
        else:
            same.setdefault(variant.specialization.key, []).append(result)
    winners = {canonical(winner): winner for family, _ in members for winner in family.binding.winners}
    first = members[0][0]
    places = {key: at for at, key in enumerate(sorted(same))}
    proofs = {family.proof.op.name: family.proof for family, _ in members if family.proof}
    return Shard(
        FORMAT,
        first.site.target.name,
        first.kernel,
        fingerprint(first.site.env),
        tuple(_variant(same[key]) for key in places),
        # The runtime takes the first that matches, so those with more conditions come first.
        tuple(winners[key] for key in sorted(winners, key=lambda key: (-len(winners[key].when), key))),
        tuple(sorted(dropped, key=lambda item: item.id)),
        {name: to_builtins(op) for name, proof in proofs.items() if (op := proof.stored(places))},
    )


def _variant(results: list[VariantResult]) -> Variant:
    """Several entries may ask for the same thing."""
    first, *_ = ordered = sorted(results, key=lambda result: result.variant.name)
    assert first.built is not None
    return Variant(first.variant.specialization, first.built, tuple(result.variant.origin for result in ordered))
