"""Checks a tuned table's rows against their kernel, and records which rows lead to each variant."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

import msgspec

from build_farm.model.errors import Position, Problem, did_you_mean, listing
from build_farm.model.manifest import KernelEntry, Row, TableRow, row_names, row_shapes
from build_farm.model.values import show_value
from build_farm.model.variants import Kernel
from build_farm.toolchains.base import Bound

# Each costs a search for a hint.
_MAX_UNKNOWN = 200


class TableChecks:
    """Tracks the rows of one entry on one target while it is expanded."""

    def __init__(self, entry: KernelEntry, kernel: Kernel, target: str) -> None:
        self._kernel = kernel
        self._rows = [(row, row.table) for row in entry.configs if row.table and row.table.serves(target)]
        self._sources: dict[str, list[TableRow]] = {}
        self._current: Row | None = None
        self.warnings: set[Problem] = set()
        # For each file, the options that it sets, each with the first row that does.
        self._options: dict[str, dict[str, str]] = {}
        for row, table in self._rows:
            for name, setting in row.settings.items():
                if name in kernel.options and setting.value is not None:
                    example = f"{table.label} sets to {show_value(setting.value)}"
                    self._options.setdefault(table.file, {}).setdefault(name, example)

    def unknown_keys(self, known: Collection[str]) -> Iterator[Problem]:
        """Yield one problem for each file and key, however many rows have it."""
        unknown: dict[tuple[str, str], list[tuple[Position, str]]] = {}
        for row, table in self._rows:
            for name in (name for name in row.settings if name not in known):
                unknown.setdefault((table.file, name), []).append((row.settings[name].at, table.label))
        for (_, name), places in islice(unknown.items(), _MAX_UNKNOWN):
            rows = listing((label for _, label in places), 3)
            cause = f"unknown key `{name}` in {rows}: not a parameter of {self._kernel.name} or a compiler option"
            guess = did_you_mean(name, known, " ").strip()
            remedy = "list it under `ignore` if only the host reads it, or map it to a parameter with `rename`"
            remedy = f"{guess} If not, {remedy}" if guess else remedy
            yield Problem.of("unknown-key", places[0][0], cause, remedy, name=name)

    def enter(self, row: Row, given: Collection[str]) -> None:
        """Make `row` the current row. `given` has the names that it and the rest of the entry set."""
        self._current = row
        if row.table:
            for name, example in self._options.get(row.table.file, {}).items():
                if name not in given:
                    remedy = f"set it in this row too; its default is {show_value(self._kernel.options[name])}"
                    cause = f"{row.table.label} lacks the compiler option `{name}`, which {example}"
                    self.warnings.add(Problem.of("missing-key", row.at, cause, remedy, name=name))

    def located(self, problem: Problem) -> Problem:
        """Prefix a problem with its bucket, if it is in the current row."""
        row = self._current
        if row and row.table and row.table.bucket and problem.at.file == row.at.file:
            return msgspec.structs.replace(problem, cause=f"{row.table.bucket}: {problem.cause}")
        return problem

    def remedy_for_missing(self, name: str) -> str | None:
        if self._current and self._current.table:
            return f"give `{name}` a value in this row (`null` is one), `rename` a key to it, or set it in `matrix`"
        return None

    def gives(self, key: str) -> None:
        """Record that the current row leads to the variant with this key."""
        if self._current and self._current.table:
            self._sources.setdefault(key, []).append(self._current.table)

    def with_provenance(self, variants: Mapping[str, Bound]) -> tuple[Bound, ...]:
        return tuple(_from_rows(bound, self._sources.get(key, ())) for key, bound in variants.items())


def _from_rows(bound: Bound, rows: Sequence[TableRow]) -> Bound:
    if not rows:
        return bound
    origin = msgspec.structs.replace(bound.origin, rows=row_names(rows), covers=row_shapes(rows))
    return msgspec.structs.replace(bound, origin=origin)
