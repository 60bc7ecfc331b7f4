"""Sets of shapes, with exact intersection and difference however wide their ranges are."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

from build_farm.model.shapes import ENDLESS, Shape, Values, shown_shapes
from build_farm.model.values import Config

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
