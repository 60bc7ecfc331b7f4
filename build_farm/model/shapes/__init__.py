"""Shapes as data: the values of a variable and their set algebra, a shape's points, and a summary of traced points."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from msgspec import Struct

from build_farm.model.values import Config, show_value

MAX_POINTS = 50_000_000
# The stop of a range that has no end, such as a table's `513..`.
ENDLESS = 2**62
# A trace's summary is exact up to this many points, or ranges of one variable.
_MAX_EXACT = 16
# Interleaved ranges with up to this many numbers are expanded, in search of a shorter form.
_MAX_EXPANDED = 4096
# The numbers in one word of a bitmap. A word must fit a signed 64-bit integer.
_WORD_BITS = 60


class Values(Struct, frozen=True, order=True, omit_defaults=True):
    """The values of one shape variable. `union`, `&` and `-` are exact, and never walk through a wide range."""

    # Whole numbers, as the start, stop and step of ranges.
    ranges: tuple[tuple[int, int, int], ...] = ()
    # Any others, such as the names of dtypes.
    others: tuple[Any, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[range], others: Iterable[Any] = ()) -> "Values":
        ranges = ((part[0], part[-1] + 1, part.step if len(part) > 1 else 1) for part in parts if part)
        return cls(tuple(ranges), tuple(others))

    @classmethod
    def union(cls, operands: Sequence["Values"]) -> "Values":
        """Merge the operands into sorted, joined ranges and sorted names."""
        parts = (part for values in operands for part in values.parts)
        return cls.of(_simplified(parts), sorted({other for values in operands for other in values.others}))

    @property
    def parts(self) -> list[range]:
        return [range(*part) for part in self.ranges]

    def __and__(self, other: "Values") -> "Values":
        parts = (_intersect(part, cut) for part, cuts in _nearby(self, other) for cut in cuts)
        return Values.of(_simplified(parts), (value for value in self.others if value in other.others))

    def __sub__(self, other: "Values") -> "Values":
        parts = (piece for part, cuts in _nearby(self, other) for piece in _subtract(part, cuts))
        return Values.of(_simplified(parts), (value for value in self.others if value not in other.others))

    def __bool__(self) -> bool:
        return bool(self.ranges or self.others)

    def __len__(self) -> int:
        return sum(map(len, self.parts)) + len(self.others)

    def __contains__(self, value: object) -> bool:
        return any(value in part for part in self.parts) if type(value) is int else value in self.others

    def shown(self) -> int | str:
        """Return a number, or text such as `1..8, 17..4096 step 16`."""
        parts = [*map(show_range, self.parts), *map(_text, self.others)]
        return parts[0] if len(parts) == 1 else ", ".join(map(str, parts))


# Every combination of the values of its variables. A set of shapes is a sequence of these.
Shape: TypeAlias = dict[str, Values]


def shown_shapes(shapes: Iterable[Shape]) -> tuple[Config, ...]:
    """Convert shapes to the form that reports and `--json` print."""
    return tuple({name: values.shown() for name, values in shape.items()} for shape in shapes)


def size(shape: Shape) -> int:
    """Count the points of a shape. The count may be too large for `len`."""
    return math.prod(sum(map(len, values.parts)) + len(values.others) for values in shape.values())


def points(shapes: Sequence[Shape], start: int, stop: int) -> Iterator[tuple[int, int, Config]]:
    """Yield each point's number, the index of its shape, and its variables."""
    first = 0
    for row, shape in enumerate(shapes):
        axes = [(name, [*values.parts, values.others], len(values)) for name, values in shape.items()]
        for number in range(max(start, first), min(stop, first + size(shape))):
            rest, point = number - first, {}
            for name, parts, length in axes:
                rest, at = divmod(rest, length)
                for part in parts:
                    if at < len(part):
                        point[name] = part[at]
                        break
                    at -= len(part)
            yield number, row, point
        first += size(shape)


class Box(Struct):
    """Collects the traced points of one shape. The result depends on neither their order nor how they were split."""

    count: int = 0
    # The points themselves, while there are few.
    points: list[Config] = []
    # Each variable's integers, as a sparse bitmap from a word's index to its bits, and its other values, as text.
    bitmaps: dict[str, dict[int, int]] = {}
    others: dict[str, set[str]] = {}

    def add(self, point: Mapping[str, Any]) -> None:
        self.count += 1
        if self.count <= _MAX_EXACT:
            self.points.append({name: value if type(value) is int else _text(value) for name, value in point.items()})
        for name, value in point.items():
            if type(value) is int:
                bitmap, index = self.bitmaps.get(name) or self.bitmaps.setdefault(name, {}), value // _WORD_BITS
                bitmap[index] = bitmap.get(index, 0) | 1 << value % _WORD_BITS
            else:
                self.others.setdefault(name, set()).add(_text(value))

    def merge(self, other: "Box") -> None:
        self.count += other.count
        self.points = (self.points + other.points)[:_MAX_EXACT]
        for name, words in other.bitmaps.items():
            bitmap = self.bitmaps.setdefault(name, {})
            bitmap.update({index: bitmap.get(index, 0) | bits for index, bits in words.items()})
        for name, values in other.others.items():
            self.others.setdefault(name, set()).update(values)

    def shapes(self, within: Shape) -> list[Shape]:
        """Summarize the points, which came from `within`, in a size that does not grow with their number.

        A few points are listed exactly. Of more, each variable's values are listed, or their hull if they are too
        irregular. The summary never reaches outside `within`, so a trace's summaries add up to exactly its points.
        """
        names = sorted({*self.bitmaps, *self.others})
        if self.count <= _MAX_EXACT:
            return _factored(self.points, names) if names else []
        shape = {
            name: Values.of(_summary(self.bitmaps.get(name, {}), within[name]), sorted(self.others.get(name, ())))
            for name in names
        }
        return [shape]


def _text(value: object) -> str:
    return value if isinstance(value, str) else show_value(value)


def _factored(points: Sequence[Config], names: Sequence[str]) -> list[Shape]:
    """Write exactly these points as shapes. Values of the first variable share a shape if the rest is the same."""
    if not names:
        return [{}]
    groups: dict[tuple[tuple[str, Values], ...], list[Values]] = {}
    for value in {point[names[0]] for point in points}:
        single = Values(others=(value,)) if isinstance(value, str) else Values(((value, value + 1, 1),))
        for rest in _factored([point for point in points if point[names[0]] == value], names[1:]):
            groups.setdefault(tuple(rest.items()), []).append(single)
    shapes = sorted(((names[0], Values.union(singles)), *rest) for rest, singles in groups.items())
    return list(map(dict, shapes))


def _summary(bitmap: Mapping[int, int], within: Values) -> list[range]:
    """Return a bitmap's numbers as ranges or, if that takes many, the part of `within` that lies in their hull."""
    parts = _joined(
        range(index * _WORD_BITS + run.start(), index * _WORD_BITS + run.end())
        for index, bits in sorted(bitmap.items())
        for run in re.finditer("1+", f"{bits:b}"[::-1])
    )
    if len(parts) <= _MAX_EXACT:
        return parts
    step = math.gcd(*(number - parts[0].start for part in parts for number in part[:2]))
    return (Values.of([range(parts[0].start, parts[-1].stop, step)]) & within).parts


def _nearby(values: Values, other: Values) -> Iterator[tuple[range, list[range]]]:
    """Pair each range of `values` with the ranges of `other` that may overlap it, sorted by their start."""
    cuts = [range(*part) for part in sorted(other.ranges)]
    starts, reach = [cut.start for cut in cuts], list(accumulate((cut.stop for cut in cuts), max))
    for part in values.parts:
        yield part, cuts[bisect_right(reach, part.start) : bisect_left(starts, part.stop)]


def _intersect(first: range, second: range) -> range:
    """Return the numbers that are in both ranges, by the Chinese remainder theorem."""
    divisor, step = math.gcd(first.step, second.step), math.lcm(first.step, second.step)
    distance, remainder = divmod(second.start - first.start, divisor)
    if remainder:
        return range(0)
    shared = first.start + first.step * distance * pow(first.step // divisor, -1, second.step // divisor)
    start = max(first.start, second.start)
    return range(start + (shared - start) % step, min(first.stop, second.stop), step)


def _subtract(part: range, cuts: Sequence[range]) -> Iterator[range]:
    """Yield the pieces of `part` that lie in none of the sorted `cuts`."""
    pending = [part]
    for cut in cuts:
        yield from (piece for piece in pending if piece.stop <= cut.start)
        pending = [rest for piece in pending if piece.stop > cut.start for rest in _around(piece, cut) if rest]
    yield from pending


def _around(part: range, cut: range) -> list[range]:
    """Split `part` into the pieces before, between and after the numbers that it shares with `cut`."""
    shared = _intersect(part, cut)
    if not shared:
        return [part]
    first, last, period = part.index(shared[0]), part.index(shared[-1]), shared.step // part.step
    # Either a range for each gap, or one for each offset within the gaps: whichever takes fewer.
    if len(shared) <= period:
        between = [part[at + 1 : at + period] for at in range(first, last, period)]
    else:
        between = [part[first + offset : last : period] for offset in range(1, period)]
    return [part[:first], *between, part[last + 1 :]]


def _simplified(parts: Iterable[range]) -> list[range]:
    """Sort ranges and join them. Wide ranges with different steps may still overlap afterwards."""
    joined = _joined(sorted(filter(None, parts), key=lambda part: (part.start, -part[-1], part.step)))
    interleaved = any(after.start <= before[-1] for before, after in pairwise(joined))
    if not interleaved or sum(len(part) for part in joined if part.step > 1) > _MAX_EXPANDED:
        return joined
    runs = (run for part in joined for run in ([part] if part.step == 1 else (range(n, n + 1) for n in part)))
    return min(_joined(sorted(runs, key=lambda run: run.start)), joined, key=len)


def _joined(parts: Iterable[range]) -> list[range]:
    """Join each of the sorted ranges to the one before it where they make one. A step needs three numbers."""
    joined: list[range] = []
    for whole in parts:
        for part in [whole[:1], whole[1:]] if len(whole) == 2 and whole.step > 1 else [whole]:
            joined.append(part)
            while len(joined) > 1 and (merged := _merged(*joined[-2:])):
                joined[-2:] = [merged]
            if len(joined) > 2 and all(len(one) == 1 for one in joined[-3:]):
                first, second, third = (one.start for one in joined[-3:])
                if second - first == third - second > 0:
                    joined[-3:] = [range(first, third + 1, second - first)]
    return joined


def _merged(first: range, second: range) -> range | None:
    """Return the union of two ranges, if it is a range with the step of one of them."""
    if second.start <= first[-1] and _intersect(first, second) == second:
        return first
    step, *other_steps = {part.step for part in (first, second) if len(part) > 1} or {1}
    if other_steps or second.start not in range(first.start, first[-1] + step + 1, step):
        return None
    return range(first.start, max(first[-1], second[-1]) + 1, step)


def show_range(numbers: range) -> int | str:
    if numbers.stop >= ENDLESS and len(numbers) > 1:
        return f"{numbers.start}.."
    if len(numbers) == 1:
        return numbers[0]
    if len(numbers) == 2 and numbers.step > 1:
        return f"{numbers[0]}, {numbers[1]}"
    return f"{numbers[0]}..{numbers[-1]}" + (f" step {numbers.step}" if numbers.step > 1 else "")


def show_shapes(shapes: Sequence[Config]) -> str:
    return "; ".join(" ".join(f"{name}={value}" for name, value in shape.items()) for shape in shapes)


# The values of all variables of a shape except the main one, sorted by name.
Rest: TypeAlias = tuple[tuple[str, Values], ...]


# The main variable of a shape that does not limit it.
_ANY = Values(((1, ENDLESS, 1),))


def main_variable(shapes: Iterable[Shape]) -> str:
    """Choose the variable that varies most: M, else one with a range, else the one with the most distinct values."""
    seen: dict[str, set[Values]] = {}
    for name, values in (item for shape in shapes for item in shape.items()):
        seen.setdefault(name, set()).add(values)

    def rank(name: str) -> tuple[bool, bool, int]:
        return name == "M", any(len(part) > 1 for values in seen[name] for part in values.parts), len(seen[name])

    return max(sorted(seen), key=rank, default="M")


class ShapeSet(Struct, frozen=True):
    """Shapes grouped by all but their main variable, so that the many ranges of M for one N and K are one group.

    `&` and `-` work group by group, and `uncovered` across groups. Both sets must have the same main variable.
    """

    main: str
    groups: dict[Rest, Values]

    @classmethod
    def of(cls, shapes: Iterable[Shape], main: str) -> "ShapeSet":
        groups: dict[Rest, list[Values]] = {}
        for shape in shapes:
            rest = tuple((name, Values.union([shape[name]])) for name in sorted(shape) if name != main)
            groups.setdefault(rest, []).append(shape.get(main, _ANY))
        return cls(main, {rest: Values.union(operands) for rest, operands in groups.items()})

    def __bool__(self) -> bool:
        return bool(self.groups)

    def __and__(self, other: "ShapeSet") -> "ShapeSet":
        groups = ((rest, values & other.groups[rest]) for rest, values in self.groups.items() if rest in other.groups)
        return ShapeSet(self.main, {rest: values for rest, values in groups if values})

    def __sub__(self, other: "ShapeSet") -> "ShapeSet":
        groups = ((rest, values - other.groups.get(rest, Values())) for rest, values in self.groups.items())
        return ShapeSet(self.main, {rest: values for rest, values in groups if values})

    def uncovered(self, new: "ShapeSet", *, tables: bool = False) -> "ShapeSet":
        """Return the shapes that no shape of `new` contains.

        With `tables`, a host uses the table for exactly this N and K if there is one, and otherwise a more general one.
        """
        lost, covers = [], new.shapes()
        for rest, values in (self - new).groups.items():
            pieces = [{**dict(rest), self.main: values}]
            for cover in () if tables and rest in new.groups else covers:
                if pieces and not (tables and cover.keys() - pieces[0].keys()):
                    pieces = [outside for piece in pieces for outside in _outside(piece, cover)]
            lost += pieces
        return ShapeSet.of(lost, self.main)

    def shapes(self) -> Sequence[Shape]:
        return [
            dict(rest) if rest and values == _ANY else {self.main: values, **dict(rest)}
            for rest, values in sorted(self.groups.items())
        ]

    def shown(self) -> tuple[Config, ...]:
        return shown_shapes(self.shapes())


def _outside(shape: Shape, cover: Shape) -> Iterator[Shape]:
    """Split the part of `shape` that is outside `cover` into shapes."""
    inside = {}
    for name in filter(cover.__contains__, shape):
        inside[name] = shape[name] & cover[name]
        if not inside[name]:
            yield shape
            return
    for name, values in inside.items():
        if beyond := shape[name] - cover[name]:
            yield shape | {name: beyond}
        shape = shape | {name: values}
