"""Splits a set of shapes by table rows, or by the value of an expression."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from build_farm.model.errors import listing
from build_farm.model.expressions import parse_formula
from build_farm.model.manifest import OpRow
from build_farm.model.shapes import Shape, Values, show_range, size

MAX_TRIES = 1_000_000


def show_region(region: Shape) -> str:
    return " ".join(f"{name}={listing((str(show_range(r)) for r in it.parts), 3, ',')}" for name, it in region.items())


def split_by_rows(region: Shape, rows: Sequence[OpRow], done: int = 0) -> Iterator[tuple[Shape, Sequence[OpRow]]]:
    """Split `region` into parts, each with the rows that hold all of it. No other row holds any of it."""
    if done == len(region):
        yield region, rows
        return
    # M has the most cuts, and it is cheapest to make them last, among few rows.
    name = sorted(region, key=lambda name: name == "M")[done]
    spans = [row.bounds.get(name, (0, None)) for row in rows]
    cuts = sorted({0, 2**63, *(first for first, _ in spans), *(last + 1 for _, last in spans if last is not None)})
    ranges, parts = region[name].parts, dict[tuple[OpRow, ...], list[range]]()
    for start, stop in itertools.pairwise(cuts):
        inside = (r[bisect.bisect_left(r, start) : bisect.bisect_left(r, stop)] for r in ranges)
        if values := list(filter(None, inside)):
            holds = (first <= start and (last is None or start <= last) for first, last in spans)
            parts.setdefault(tuple(itertools.compress(rows, holds)), []).extend(values)
    for holding, values in parts.items():
        yield from split_by_rows(region | {name: Values.of(values)}, holding, done + 1)


def split_by_value(region: Shape, text: str, fixed: Mapping[str, Any]) -> list[tuple[Any, Shape]]:
    """Each value that an expression takes, with the smallest region around the shapes that give it.

    Raises ArithmeticError, TypeError or ValueError.
    """
    formula, names = parse_formula(text)
    sizes = tuple((name, values) for name, values in region.items() if name in names)
    if not sizes:
        return [(formula(fixed), region)]
    others = tuple((name, repr(fixed[name]), fixed[name]) for name in names - region.keys())
    return [(value, region | part) for value, part in _try_every_point(text, sizes, others)]


@lru_cache(maxsize=4096)
def _try_every_point(
    text: str, sizes: tuple[tuple[str, Values], ...], others: tuple[tuple[str, str, Any], ...]
) -> list[tuple[Any, Shape]]:
    names, axes = zip(*sizes, strict=True)
    if (count := size(dict(sizes))) > MAX_TRIES:
        raise ValueError(f"that takes trying {count:,} values of {listing(names)}, and the limit is {MAX_TRIES:,}")
    formula, variables = parse_formula(text)[0], {name: value for name, _, value in others}
    points: dict[tuple[type, Any], list[tuple[int, ...]]] = {}
    for point in itertools.product(*(itertools.chain(*axis.parts) for axis in axes)):
        variables.update(zip(names, point, strict=True))
        value = formula(variables)
        points.setdefault((type(value), value), []).append(point)
    return [
        (value, dict(zip(names, map(_ranges, zip(*group, strict=True)), strict=True)))
        for (_, value), group in points.items()
    ]


def _ranges(numbers: Sequence[int]) -> Values:
    runs: list[range] = []
    for number in sorted(set(numbers)):
        if runs and (len(runs[-1]) == 1 or number == runs[-1][-1] + runs[-1].step):
            runs[-1] = range(runs[-1].start, number + 1, number - runs[-1][-1])
        else:
            runs.append(range(number, number + 1))
    return Values.of(runs)
