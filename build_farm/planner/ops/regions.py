"""Sets of shapes, and cutting them by table rows or by the value of an expression."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from build_farm.model.errors import listing
from build_farm.model.expressions import parse_formula
from build_farm.model.shapes import show_range
from build_farm.planner.ops.rules import Rule

MAX_TRIES = 1_000_000

Values: TypeAlias = tuple[range, ...]
# Every combination of the values of each size.
Region: TypeAlias = dict[str, Values]


def show_region(region: Region) -> str:
    shown = {name: [str(show_range(r)) for r in values] for name, values in region.items()}
    return " ".join(f"{name}={listing(parts, 3, ',')}" for name, parts in shown.items())


def by_rules(region: Region, rules: Sequence[Rule], done: int = 0) -> Iterator[tuple[Region, Sequence[Rule]]]:
    """Parts that make up `region`, each with the rules that hold all of it. No other rule holds any of it."""
    if done == len(region):
        yield region, rules
        return
    # M has the most cuts, and it is cheapest to make them last, among few rules.
    name = sorted(region, key=lambda name: name == "M")[done]
    spans = [rule.bounds.get(name, (0, None)) for rule in rules]
    cuts = sorted({0, 2**63, *(first for first, _ in spans), *(last + 1 for _, last in spans if last is not None)})
    parts: dict[tuple[Rule, ...], list[range]] = {}
    for start, stop in itertools.pairwise(cuts):
        inside = (r[bisect.bisect_left(r, start) : bisect.bisect_left(r, stop)] for r in region[name])
        if values := list(filter(None, inside)):
            holds = (first <= start and (last is None or start <= last) for first, last in spans)
            parts.setdefault(tuple(itertools.compress(rules, holds)), []).extend(values)
    for holding, values in parts.items():
        yield from by_rules(region | {name: tuple(values)}, holding, done + 1)


def by_value(region: Region, text: str, fixed: Mapping[str, Any]) -> list[tuple[Any, Region]]:
    """Each value that an expression takes, with the least region around the shapes that give it.

    Raises ArithmeticError, TypeError or ValueError.
    """
    formula, names = parse_formula(text)
    sizes = tuple((name, values) for name, values in region.items() if name in names)
    if not sizes:
        return [(formula(fixed), region)]
    others = tuple((name, repr(fixed[name]), fixed[name]) for name in names - region.keys())
    return [(value, region | part) for value, part in _tried(text, sizes, others)]


@lru_cache(maxsize=4096)
def _tried(
    text: str, sizes: tuple[tuple[str, Values], ...], others: tuple[tuple[str, str, Any], ...]
) -> list[tuple[Any, Region]]:
    names, axes = zip(*sizes, strict=True)
    if (count := math.prod(sum(map(len, axis)) for axis in axes)) > MAX_TRIES:
        raise ValueError(f"that takes trying {count:,} values of {listing(names)}, and the limit is {MAX_TRIES:,}")
    formula, variables = parse_formula(text)[0], {name: value for name, _, value in others}
    points: dict[tuple[type, Any], list[tuple[int, ...]]] = {}
    for point in itertools.product(*(itertools.chain(*axis) for axis in axes)):
        variables.update(zip(names, point, strict=True))
        value = formula(variables)
        points.setdefault((type(value), value), []).append(point)
    return [
        (value, dict(zip(names, map(_ranges, zip(*own, strict=True)), strict=True)))
        for (_, value), own in points.items()
    ]


def _ranges(numbers: Sequence[int]) -> Values:
    runs: list[range] = []
    for number in sorted(set(numbers)):
        if runs and (len(runs[-1]) == 1 or number == runs[-1][-1] + runs[-1].step):
            runs[-1] = range(runs[-1].start, number + 1, number - runs[-1][-1])
        else:
            runs.append(range(number, number + 1))
    return tuple(runs)
