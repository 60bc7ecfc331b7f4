"""Where a config from a tuned table came from, and the shapes that it serves."""

from collections.abc import Iterable

from msgspec import Struct

from build_farm.model.shapes import ENDLESS, Shape, Values


def span(first: int, last: int | None) -> Values:
    """The values from `first` to `last`, both included. None is unbounded."""
    return Values(((first, ENDLESS if last is None else last + 1, 1),))


class TableRow(Struct, frozen=True):
    # Relative to the manifest, since it goes into the release.
    file: str
    # A JSON table's bucket. A CSV row has none, and is named by its line.
    bucket: str
    line: int
    # None serves every target.
    target: str | None
    # The sizes other than M.
    shape: dict[str, int]
    # One range. It is None if the row has no M, or if no M reaches its bucket.
    m: Values | None

    @property
    def label(self) -> str:
        return self.bucket or f"line {self.line}"

    @property
    def least_m(self) -> int:
        return 0 if self.m is None else self.m.ranges[0][0]

    def serves(self, target: str) -> bool:
        return self.target in (None, target)


def row_names(rows: Iterable[TableRow]) -> tuple[str, ...]:
    """Name rows for `Origin.rows`. Buckets sort by M and not by line, so that reformatting changes no release."""
    ordered = sorted(rows, key=lambda row: (row.file, row.least_m if row.bucket else row.line))
    return tuple(dict.fromkeys(f"{row.file}, {row.label}" for row in ordered))


def row_shapes(rows: Iterable[TableRow]) -> tuple[Shape, ...]:
    """The shapes for `Origin.covers`. Rows that differ only in M make one shape."""
    runs: dict[tuple[tuple[str, int], ...], list[tuple[int, int, int]]] = {}
    for row in sorted((row for row in rows if row.shape or row.m is not None), key=lambda row: row.least_m):
        joined = runs.setdefault(tuple(sorted(row.shape.items())), [])
        for start, stop, _ in () if row.m is None else row.m.ranges:
            if joined and start <= joined[-1][1]:
                start, stop = joined[-1][0], max(stop, joined.pop()[1])
            joined.append((start, stop, 1))
    return tuple(
        ({"M": Values(tuple(runs[rest]))} if runs[rest] else {}) | {name: span(n, n) for name, n in rest}
        for rest in sorted(runs)
    )
