"""Where a config from a tuned table came from, and the shapes that it serves."""

from collections.abc import Iterable

from msgspec import Struct

from build_farm.model.shapes import ENDLESS, Shape, Values


class Span(Struct, frozen=True):
    """Values of M, both ends included. `last` is None where there is no end."""

    first: int
    last: int | None

    def __contains__(self, number: int) -> bool:
        return self.first <= number and (self.last is None or number <= self.last)

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}..{self.last or ''}"


class TableRow(Struct, frozen=True):
    # Relative to the manifest, since it goes into the release.
    file: str
    # A JSON table's bucket. A CSV row has none, and goes by its line.
    bucket: str
    line: int
    # None serves every target.
    target: str | None
    # All of the shape but M.
    shape: dict[str, int]
    span: Span | None

    @property
    def label(self) -> str:
        return self.bucket or f"line {self.line}"

    def serves(self, target: str) -> bool:
        return self.target in (None, target)


def row_names(rows: Iterable[TableRow]) -> tuple[str, ...]:
    """As `Origin.rows` has them. A bucket's line must not count: reformatting a table changes no release."""
    ordered = sorted(rows, key=lambda row: (row.file, row.span.first if row.bucket and row.span else row.line))
    return tuple(dict.fromkeys(f"{row.file}, {row.label}" for row in ordered))


def row_shapes(rows: Iterable[TableRow]) -> tuple[Shape, ...]:
    """As `Origin.covers` has them: rows that differ only in M make one shape."""
    spans: dict[tuple[tuple[str, int], ...], list[Span]] = {}
    for row in rows:
        if row.span or row.shape:
            spans.setdefault(tuple(sorted(row.shape.items())), []).extend([row.span] if row.span else [])
    return tuple(
        ({"M": _joined(spans[rest])} if spans[rest] else {}) | {name: Values(((n, n + 1, 1),)) for name, n in rest}
        for rest in sorted(spans)
    )


def _joined(spans: Iterable[Span]) -> Values:
    runs: list[Span] = []
    for span in sorted(spans, key=lambda span: span.first):
        if not runs or (span.first not in runs[-1] and span.first - 1 not in runs[-1]):
            runs.append(span)
        elif span.last is None or span.last not in runs[-1]:
            runs[-1] = Span(runs[-1].first, span.last)
    return Values(tuple((run.first, ENDLESS if run.last is None else run.last + 1, 1) for run in runs))
