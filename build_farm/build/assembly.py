"""From built variants to the shards of a release. Nothing here may depend on order, paths or time."""

from collections.abc import Iterable, Sequence

from build_farm.build.planning import Family
from build_farm.model.encoding import canonical, fingerprint
from build_farm.model.release import FORMAT, Shard, Variant
from build_farm.model.results import VariantResult


def shards_of(families: Iterable[tuple[Family, Sequence[VariantResult]]]) -> list[Shard]:
    grouped: dict[str, tuple[Family, dict[str, list[VariantResult]]]] = {}
    for family, results in families:
        key = canonical((family.site.target.name, family.kernel, family.site.env))
        _, same = grouped.setdefault(key, (family, {}))
        for result in results:
            same.setdefault(result.variant.specialization.key, []).append(result)
    return [
        Shard(
            FORMAT,
            family.site.target.name,
            family.kernel,
            fingerprint(family.site.env),
            tuple(_variant(same[key]) for key in sorted(same)),
        )
        for family, same in grouped.values()
    ]


def _variant(results: list[VariantResult]) -> Variant:
    """Several entries may ask for the same thing."""
    first, *_ = ordered = sorted(results, key=lambda result: result.variant.name)
    assert first.built is not None
    return Variant(first.variant.specialization, first.built, tuple(result.variant.origin for result in ordered))
