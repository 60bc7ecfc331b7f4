"""Sets of shapes that can be intersected and subtracted exactly, however wide their ranges are."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from build_farm.model.shapes import show_range
from build_farm.model.values import Config

# The end of a range that has none, such as a table's `513..`.
ENDLESS = 2**64
_RANGE = re.compile(r"(-?\d+)(?:(\.\.)(-?\d+)?(?: step ([1-9]\d*))?)?")

# A set of one variable's values is a bit mask. A set of shapes maps the masks of the other variables to that of
# the main one, so that the thousands of ranges of M for one N and K are one integer.
Rest = tuple[tuple[str, int], ...]
Shapes = dict[Rest, int]


@lru_cache(maxsize=1 << 16, typed=True)
def parts_of(value: object) -> tuple[range | str, ...]:
    """A variable's values as `Origin.shapes` writes them: ranges of whole numbers, and any others as text."""
    parts: list[range | str] = []
    for text in str(value).split(", "):
        if found := _RANGE.fullmatch(text):
            last = int(found[3]) if found[3] else ENDLESS if found[2] else int(found[1])
            parts.append(range(int(found[1]), last + 1, int(found[4] or 1)))
        else:
            parts.append(text)
    return tuple(parts)


def main_variable(shapes: Sequence[Config]) -> str:
    """M, or else the variable that is written in the most ways, or else the one with a range."""
    spellings: dict[str, set[str]] = {}
    for name, value in (item for shape in shapes for item in shape.items()):
        spellings.setdefault(name, set()).add(str(value))
    return max(
        sorted(spellings),
        key=lambda name: (name == "M", any(".." in text for text in spellings[name]), len(spellings[name])),
        default="M",
    )


class _Axis:
    """One bit for each stretch of numbers that no range cuts, and then one for each other value."""

    def __init__(self, values: set[str]) -> None:
        parts = {part for value in values for part in parts_of(value)}
        runs = (run for part in parts if isinstance(part, range) for run in _runs(part))
        self._cuts = sorted({1, ENDLESS + 1, *(cut for run in runs for cut in run)})
        self._texts = sorted(part for part in parts if isinstance(part, str))
        self._bits: dict[int | str, int] = {cut: at for at, cut in enumerate(self._cuts)}
        self._bits |= {text: at for at, text in enumerate(self._texts, len(self._cuts) - 1)}
        self.all = (1 << len(self._cuts) - 1 + len(self._texts)) - 1
        self.masks = {value: self._mask(value) for value in values}

    def _mask(self, value: str) -> int:
        digits = bytearray(b"0" * self.all.bit_length())
        for part in parts_of(value):
            if isinstance(part, str):
                digits[self._bits[part]] = ord("1")
            else:
                for start, stop in _runs(part):
                    digits[self._bits[start] : self._bits[stop]] = b"1" * (self._bits[stop] - self._bits[start])
        return int(digits[::-1], 2)

    def shown(self, mask: int) -> int | str:
        cuts, stretches = self._cuts, len(self._cuts) - 1
        bits = f"{mask:b}"[::-1]
        runs: list[range] = []
        for found in re.finditer("1+", bits[:stretches]):
            start, stop = cuts[found.start()], cuts[found.end()]
            last = runs[-1] if runs and runs[-1].stop <= ENDLESS else None
            if last and stop == start + 1 and (len(last) == 1 or start - last[-1] == last.step):
                runs[-1] = range(last.start, stop, start - last[-1])
            else:
                runs.append(range(start, stop))
        parts = [f"{run.start}.." if run.stop > ENDLESS else show_range(run) for run in runs]
        parts += [text for text, bit in zip(self._texts, bits[stretches:], strict=False) if bit == "1"]
        return parts[0] if len(parts) == 1 else ", ".join(map(str, parts))


def _runs(numbers: range) -> Iterator[tuple[int, int]]:
    return iter([(numbers.start, numbers.stop)]) if numbers.step == 1 else ((n, n + 1) for n in numbers)


class Space:
    """The shapes that are to be compared with one another."""

    def __init__(self, shapes: Sequence[Config]) -> None:
        self._main = main_variable(shapes)
        values: dict[str, set[str]] = {self._main: set()}
        for name, value in (item for shape in shapes for item in shape.items()):
            values.setdefault(name, set()).add(str(value))
        self._axes = {name: _Axis(own) for name, own in values.items()}

    def set_of(self, shapes: Iterable[Config]) -> Shapes:
        found: Shapes = {}
        for shape in shapes:
            masks = {name: self._axes[name].masks[str(value)] for name, value in sorted(shape.items())}
            main = masks.pop(self._main, self._axes[self._main].all)
            rest = tuple(masks.items())
            found[rest] = found.get(rest, 0) | main
        return found

    def shown(self, shapes: Shapes) -> tuple[Config, ...]:
        return tuple(
            {
                name: self._axes[name].shown(mask)
                for name, mask in ((self._main, main), *rest)
                if name != self._main or mask != self._axes[name].all or not rest
            }
            for rest, main in sorted(shapes.items())
        )

    def uncovered(self, old: Shapes, new: Shapes, *, tables: bool) -> Shapes:
        """The shapes of `old` that none of `new` holds.

        With `tables`, the host takes the table for just this N and K if there is one, and else a more general one.
        """
        lost: Shapes = {}
        for rest, main in without(old, new).items():
            boxes = [dict(rest) | {self._main: main}]
            for other, mask in new.items() if not (tables and rest in new) else ():
                cover = dict(other) | {self._main: mask}
                if boxes and not (tables and cover.keys() - boxes[0].keys()):
                    boxes = [piece for box in boxes for piece in _outside(box, cover)]
            for box in boxes:
                left, key = box.pop(self._main), tuple(box.items())
                lost[key] = lost.get(key, 0) | left
        return lost


def _outside(box: dict[str, int], cover: dict[str, int]) -> Iterator[dict[str, int]]:
    shared = [name for name in box if name in cover]
    if not all(box[name] & cover[name] for name in shared):
        yield box
        return
    for name in shared:
        if beyond := box[name] & ~cover[name]:
            yield box | {name: beyond}
        box = box | {name: box[name] & cover[name]}


def without(shapes: Shapes, others: Shapes) -> Shapes:
    """Less those of `others` that agree with them in all but the main variable."""
    return {rest: left for rest, main in shapes.items() if (left := main & ~others.get(rest, 0))}


def common(shapes: Shapes, others: Shapes) -> Shapes:
    return {rest: both for rest, main in shapes.items() if (both := main & others.get(rest, 0))}
