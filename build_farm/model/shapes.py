"""The points of a `shapes` key, and a summary of any set of them that does not grow with the set."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from build_farm.model.values import Config, show_value

MAX_POINTS = 50_000_000
# The stop of a range that has no end, such as a table's `513..`.
ENDLESS = 2**62


class Values(Struct, frozen=True, omit_defaults=True):
    """The values of one shape variable."""

    # Whole numbers, as the start, stop and step of ranges.
    ranges: tuple[tuple[int, int, int], ...] = ()
    # Any others, such as the names of dtypes.
    others: tuple[Any, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[range], others: Iterable[Any] = ()) -> "Values":
        ranges = ((part[0], part[-1] + 1, part.step if len(part) > 1 else 1) for part in parts if part)
        return cls(tuple(ranges), tuple(others))

    @property
    def parts(self) -> list[range]:
        return [range(*part) for part in self.ranges]

    def __len__(self) -> int:
        return sum(map(len, self.parts)) + len(self.others)

    def __contains__(self, value: object) -> bool:
        return any(value in part for part in self.parts) if type(value) is int else value in self.others

    def shown(self) -> int | str:
        """A number, or text such as `1..8, 17..4096 step 16`."""
        parts = [*map(show_range, self.parts), *(v if isinstance(v, str) else show_value(v) for v in self.others)]
        return parts[0] if len(parts) == 1 else ", ".join(map(str, parts))


# Every combination of the values of its variables. A set of shapes is a sequence of these.
Shape: TypeAlias = dict[str, Values]


def shown_shapes(shapes: Iterable[Shape]) -> tuple[Config, ...]:
    """The form that reports and `--json` print."""
    return tuple({name: values.shown() for name, values in shape.items()} for shape in shapes)


def size(shape: Shape) -> int:
    """The number of points. It may be too large for `len`."""
    return math.prod(sum(map(len, values.parts)) + len(values.others) for values in shape.values())


def points(shapes: Sequence[Shape], start: int, stop: int) -> Iterator[tuple[int, int, Config]]:
    """Each point's number, the index of its shape, and its variables."""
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
    """The smallest box around some points. The result does not depend on the order in which they came."""

    count: int = 0
    # For a variable's whole numbers: the least, the greatest, and the largest step that reaches them all.
    ranges: dict[str, list[int]] = {}
    others: dict[str, set[str]] = {}

    def add(self, point: Mapping[str, Any]) -> None:
        self.count += 1
        for name, value in point.items():
            known = self.ranges.get(name)
            if type(value) is not int:
                self.others.setdefault(name, set()).add(value if isinstance(value, str) else show_value(value))
            elif known is None or known[0] != value:
                self._widen(name, value, value, 0)

    def merge(self, other: "Box") -> None:
        self.count += other.count
        for name, (least, greatest, step) in other.ranges.items():
            self._widen(name, least, greatest, step)
        for name, values in other.others.items():
            self.others.setdefault(name, set()).update(values)

    def _widen(self, name: str, least: int, greatest: int, step: int) -> None:
        low, high, own = self.ranges.get(name) or (least, greatest, step)
        self.ranges[name] = [min(low, least), max(high, greatest), math.gcd(own, step, low - least)]

    def shape(self, within: Shape | None = None) -> Shape:
        """Cut to the product that the points came from, the boxes of a trace add up to exactly its points."""
        found: Shape = {}
        for name in sorted({*self.ranges, *self.others}):
            parts: list[range] = []
            if name in self.ranges:
                low, high, step = self.ranges[name]
                whole = range(low, high + 1, step or 1)
                parts = _cut(whole, within[name]) if within and name in within else [whole]
            found[name] = Values.of(parts, sorted(self.others.get(name, ())))
        return found


def _cut(whole: range, values: Values) -> list[range]:
    pieces = []
    for part in values.parts:
        own = range(part.start, min(part.stop, whole.stop), part.step)
        own = own[bisect_left(own, whole.start) :]
        first = next((number for number in own[: whole.step] if number in whole), own.stop)
        pieces.append(range(first, own.stop, math.lcm(own.step, whole.step)))
    joined: list[range] = []
    for piece in sorted(filter(None, pieces), key=lambda piece: (piece.start, piece.step, piece.stop)):
        last = joined[-1] if joined else range(0)
        dense = all(len(one) == 1 or one.step == whole.step for one in (last, piece))
        if last and dense and piece.start <= last[-1] + whole.step:
            joined[-1] = range(last.start, max(last[-1], piece[-1]) + 1, whole.step)
        else:
            joined.append(piece)
    return joined


def show_range(numbers: range) -> int | str:
    if numbers.stop >= ENDLESS:
        return f"{numbers.start}.."
    if len(numbers) == 1:
        return numbers[0]
    if len(numbers) == 2 and numbers.step > 1:
        return f"{numbers[0]}, {numbers[1]}"
    return f"{numbers[0]}..{numbers[-1]}{f' step {numbers.step}' * (numbers.step > 1)}"


def show_shapes(shapes: Sequence[Config]) -> str:
    return "; ".join(" ".join(f"{name}={value}" for name, value in shape.items()) for shape in shapes)
