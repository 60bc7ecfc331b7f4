"""Explains a plan's variant count: which arguments and options multiply it, and what it costs to build."""

from collections.abc import Iterable, Mapping

from build_farm.analysis.coverage import coverage_of, is_coverable
from build_farm.model.results import PlannedVariant, Share

# The compile time of a kernel that this machine has never compiled: about that of a GEMM.
ASSUMED_SECONDS = 1.0

ShareKey = tuple[str, str, str, str]


def share_key(variant: PlannedVariant) -> ShareKey:
    return variant.release, variant.name, variant.target.name, str(variant.kernel)


def explain(
    variants: Iterable[PlannedVariant], seconds: Mapping[str, float], savings: Mapping[ShareKey, Mapping[str, int]]
) -> tuple[Share, ...]:
    """Count the variants of each release, entry, target and kernel.

    `seconds` has the known compile times, and `savings` the variants that making a constexpr dynamic would save.
    """
    groups: dict[ShareKey, list[PlannedVariant]] = {}
    for variant in variants:
        groups.setdefault(share_key(variant), []).append(variant)
    shares = []
    for key, group in groups.items():
        each, count = seconds.get(timing := group[0].timing_key, ASSUMED_SECONDS), len(group)
        coverage = coverage_of((variant.kernel, variant.specialization) for variant in group if is_coverable(variant))
        left = {name: count - saved for name, saved in savings.get(key, {}).items()}
        cost = (count * each, timing in seconds)
        shares.append(Share(*key, count, _multipliers(group), *cost, coverage if coverage.configs else None, left))
    return tuple(shares)


def _multipliers(variants: list[PlannedVariant]) -> dict[str, int]:
    """For each argument or option that varies, count the variants that would be left if it did not."""
    columns: dict[str, dict[int, str]] = {}
    for at, variant in enumerate(variants):
        names = (parameter.name for parameter in variant.kernel.parameters)
        cells = dict(zip(names, variant.specialization.arguments, strict=True)) | variant.specialization.options
        for name, cell in cells.items():
            columns.setdefault(name, {})[at] = cell if isinstance(cell, str) else repr(cell)
    # Columns that vary together, such as the size classes of all pointers, count as one.
    patterns: dict[tuple[int, ...], list[str]] = {}
    for name, column in columns.items():
        codes: dict[str | None, int] = {}
        pattern = tuple(codes.setdefault(column.get(at), len(codes)) for at in range(len(variants)))
        if len(codes) > 1:
            patterns.setdefault(pattern, []).append(name)
    left = {
        ", ".join(names): len(set(zip(*(other for other in patterns if other is not pattern), strict=True))) or 1
        for pattern, names in patterns.items()
    }
    return {name: count for name, count in sorted(left.items(), key=lambda item: item[1]) if count < len(variants)}
