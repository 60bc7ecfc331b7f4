"""Splits a set of shapes by table rows, or by the value of an expression."""

import ast
import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from build_farm.model.errors import listing
from build_farm.model.manifest import OpRow
from build_farm.model.shapes import Shape, Values, show_range, size
from build_farm.model.shapes.expressions import OPERATIONS, Formula, parse_with

MAX_TRIES = 1_000_000
_MAX_OPERAND = 2**128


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
    # The region's values and the rows from each cut to the next, where it has any values.
    pieces: dict[int, tuple[list[range], list[OpRow]]] = {}
    for whole in region[name].parts:
        while whole:
            after = bisect.bisect_right(cuts, whole[0])
            count = bisect.bisect_left(whole, cuts[after])
            pieces.setdefault(cuts[after - 1], ([], []))[0].append(whole[:count])
            whole = whole[count:]
    starts, parts = sorted(pieces), dict[tuple[OpRow, ...], list[range]]()
    for row, (first, last) in zip(rows, spans, strict=True):
        for start in starts[bisect.bisect_left(starts, first) : None if last is None else bisect.bisect(starts, last)]:
            pieces[start][1].append(row)
    for values, rows_there in map(pieces.__getitem__, starts):
        parts.setdefault(tuple(rows_there), []).extend(values)
    for holding, values in parts.items():
        yield from split_by_rows(region | {name: Values.of(values)}, holding, done + 1)


def split_by_value(region: Shape, text: str, fixed: Mapping[str, Any]) -> list[tuple[Any, Shape]]:
    """Each value that an expression takes, with the smallest region around the shapes that give it.

    Raises ArithmeticError, TypeError or ValueError.
    """
    formula, names = _parsed(text)
    sizes = tuple((name, values) for name, values in region.items() if name in names)
    if not sizes:
        return [(formula(fixed), region)]
    others = tuple((name, repr(fixed[name]), fixed[name]) for name in names - region.keys())
    return [(value, region | part) for value, part in _try_every_point(text, sizes, others)]


@cache
def _parsed(text: str) -> tuple[Formula, frozenset[str]]:
    """Parse an expression so that it cannot fill the memory, as text times a number, or a chain of squares, would."""

    def bounded(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def apply(a: Any, b: Any) -> Any:
            if max(abs(a), abs(b)) > _MAX_OPERAND:  # `abs` raises TypeError for text and lists.
                raise OverflowError("a number in it has over 128 bits")
            return operation(a, b)

        return apply

    return parse_with(text, OPERATIONS | {op: bounded(OPERATIONS[op]) for op in (ast.Add, ast.Mult, ast.Mod)})


@lru_cache(maxsize=4096)
def _try_every_point(
    text: str, sizes: tuple[tuple[str, Values], ...], others: tuple[tuple[str, str, Any], ...]
) -> list[tuple[Any, Shape]]:
    names, axes = zip(*sizes, strict=True)
    if (count := size(dict(sizes))) > MAX_TRIES:
        raise ValueError(f"that takes trying {count:,} values of {listing(names)}, and the limit is {MAX_TRIES:,}")
    formula, variables = _parsed(text)[0], {name: value for name, _, value in others}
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
