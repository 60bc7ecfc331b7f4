"""Checks, on one target, that every call that an op's contract accepts leads to exactly one row."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from build_farm.analysis.intervals import Interval, around, interval_of, joined
from build_farm.manifest.fields import fatal
from build_farm.model.arguments import SMALL_BYTES
from build_farm.model.errors import ManifestError, Position, Problem, did_you_mean
from build_farm.model.manifest import OpRow, OpSpec, Setting
from build_farm.model.ops import Choices, Contract, Tensor, element_on, elements_spanned, show_choices, variables_of
from build_farm.model.shapes import Shape
from build_farm.model.shapes.expressions import parse_formula
from build_farm.model.targets import Target
from build_farm.model.values import Config, element_bytes, show_value, value_key
from build_farm.planner.ops.regions import show_region, split_by_rows, split_by_value

MAX_CASES = 100_000
_T = TypeVar("_T")
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_FAULTS = (ArithmeticError, AttributeError, TypeError, ValueError)


class Reached(NamedTuple):
    """A row and a specialization that some accepted call leads to."""

    row: OpRow
    choices: Choices
    constants: Config
    large: bool


class Coverage:
    def __init__(self, op: OpSpec, target: Target) -> None:
        self.target = target
        self.reached: dict[tuple[OpRow, str], Reached] = {}
        # The rows that some call leads to, whichever of the op's kernels they are for.
        self.chosen: dict[OpRow, None] = {}
        # The range, over all calls, of each number that the kernel is passed.
        self.numbers: dict[str, Interval] = {}
        self._op = op

    def walk(self) -> list[Problem]:
        """Fill in `reached` and `numbers`. Returns the first problem at each position."""
        op, problems = self._op, dict[Position, Problem]()
        rows = [row for row in op.rows if row.serves(self.target)]
        parts = (part for shape in op.contract.covers for part in split_by_rows(shape, rows))
        all_choices = list(itertools.islice(_all_choices(op.contract), MAX_CASES + 1))
        parts_in_limit = list(itertools.islice(parts, MAX_CASES // len(all_choices) + 1))
        if len(parts_in_limit) * len(all_choices) > MAX_CASES:
            cause = f"its rows, dtypes and optional tensors give `{op.name}` over {MAX_CASES:,} cases"
            return [Problem.of("over-limit", op.at, cause, "split the op, or accept less", limit=MAX_CASES)]
        for (region, holding), choices in itertools.product(parts_in_limit, all_choices):
            try:
                self.chosen[row := self._row_for(region, holding, choices)] = None
                if row.kernel == op.label:
                    self._follow(row, region, choices)
            except ManifestError as error:
                problems.setdefault(error.problems[0].at, error.problems[0])
        return list(problems.values())

    def _row_for(self, region: Shape, holding: Sequence[OpRow], choices: Choices) -> OpRow:
        op, target = self._op, self.target.name
        if not holding:
            cause = f"`{op.name}` accepts {show_region(region)}, and no row serves that on {target}"
            remedy = "add a row, such as `any` in a default table, or narrow `shapes`"
            raise fatal("not-covered", op.at, cause, remedy, target=target)
        rank = max(row.rank for row in holding)
        bucket = [row for row in holding if row.rank == rank]
        fitting = [row for row in bucket if not _unserved_choices(row, choices, target)]
        if not fitting:
            row = bucket[0]
            name = _unserved_choices(row, choices, target)[0]
            asked = show_choices({name: choices[name]})
            served = " or ".join(show_choices({name: choice}) for choice in row.only[name])
            cause = f"`{op.name}` accepts {asked}, but this row ({row.name}) is only for {served}"
            remedy = f"add a row for {asked} at {show_region(region)}, or accept less"
            raise fatal("not-covered", row.at, cause, remedy, name=name, target=target)
        first = fitting[0]
        for other in (
            row for row in fitting if (row.bounds, row.values, row.kernel) != (first.bounds, first.values, first.kernel)
        ):
            cause = f"this row ({other.name}) and another ({first.name}) both serve {show_region(region)} on {target}"
            raise fatal("ambiguous", other.at, cause, "keep one of the two, or pick one with `where`", first=first.at)
        return first

    def _follow(self, row: OpRow, whole: Shape, choices: Choices) -> None:
        """Split a row's shapes by the values of the op's constants, and check each part."""
        op = self._op
        literals = {name: setting.value for name, setting in op.literals.items()}
        fixed = row.values | literals | variables_of(op.contract, choices, self.target.name)
        states: list[tuple[Config, Shape]] = [({}, whole)]
        for name, setting in op.constants.items():
            states = [
                (constants | {name: value}, part)
                for constants, region in states
                for value, part in _evaluate(split_by_value, setting, row, region, fixed | constants)
            ]
            if len(states) + len(self.reached) > MAX_CASES:
                cause = f"with `{name}`, the op has over {MAX_CASES:,} cases"
                raise fatal("over-limit", setting.at, cause, "pass it at run time, or narrow `shapes`", limit=MAX_CASES)
        for constants, region in states:
            self._check_row(row, region, literals | constants, choices)
            self._check_requirements(row, region, fixed | constants)
            self._check_numbers(row, region, fixed | constants)
            for large in self._size_classes(region, choices):
                self.reached[row, value_key((choices, constants, large))] = Reached(row, choices, constants, large)

    def _check_row(self, row: OpRow, region: Shape, constants: Config, choices: Choices) -> None:
        """Check that a row which sets one of the op's constants has the same value for it."""
        for name, value in row.values.items():
            if name in constants and value_key(value) != value_key(constants[name]):
                call = " ".join(filter(None, [show_region(region), show_choices(choices)]))
                cause = (
                    f"`{self._op.name}` needs {name}={show_value(constants[name])} at {call}, "
                    f"but this row ({row.name}) is only for {name}={show_value(value)}"
                )
                remedy = "accept less, or `ignore` the key if the row suits any value"
                raise fatal("not-covered", row.at, cause, remedy, name=name)

    def _check_requirements(self, row: OpRow, region: Shape, fixed: Config) -> None:
        for setting in self._op.requires:
            if _evaluate(_surely_true, setting, row, region, fixed):
                continue
            for holds, part in _evaluate(split_by_value, setting, row, region, fixed):
                if not holds:
                    under, at = (f" under this row ({row.name})", row.at) if row.name else ("", setting.at)
                    cause = f"`{self._op.name}` requires `{setting.value}`, which fails{under} at {show_region(part)}"
                    raise fatal("not-covered", at, cause, "fix the config, or narrow `shapes`", value=setting.value)

    def _check_numbers(self, row: OpRow, region: Shape, fixed: Config) -> None:
        for name, setting in self._op.passed.items():
            if setting.value not in self._op.contract.arguments:
                interval = _evaluate(_interval, setting, row, region, fixed)
                self.numbers[name] = joined([interval, self.numbers.get(name, interval)])
                if interval.factor is not None and not -(2**63) <= interval.least <= interval.greatest < 2**63:
                    cause = f"`{setting.value}` may not fit 64 bits"
                    raise fatal("over-limit", setting.at, cause, "narrow `shapes`", name=name)
        for setting, limit in zip(self._op.grid, _GRID_LIMITS, strict=False):
            interval = _evaluate(_interval, setting, row, region, fixed)
            if interval.factor is None:
                _check_row_values(row, setting.value)
                cause = f"`{setting.value}` may be fractional"
                raise fatal("invalid-value", setting.at, cause, "divide with // or cdiv", value=setting.value)
            if interval.least < 0 or interval.greatest > limit:
                under = f" under the row ({row.name})" if row.name else ""
                reach = f"{interval.least if interval.least < 0 else interval.greatest:,}"
                cause = f"`{setting.value}` may reach {reach}{under}, and this axis of a grid takes 0 to {limit:,}"
                raise fatal(
                    "over-limit", setting.at, cause, "narrow `shapes`, or put it on the first axis", limit=limit
                )

    def _size_classes(self, region: Shape, choices: Choices) -> set[bool]:
        if self.target.backend == "cuda":
            return {False}
        given = [tensor for name, tensor in self._op.contract.tensors.items() if choices.get(name, True)]
        spans = [self._span(tensor, region, choices) for tensor in given]
        return {max(ends) > SMALL_BYTES for ends in zip(*spans, strict=True)}

    def _span(self, tensor: Tensor, region: Shape, choices: Choices) -> list[int]:
        """The fewest and the most bytes from a tensor's start to its end."""
        shape, strides = ([_interval(region, text, {}) for text in texts] for texts in (tensor.shape, tensor.strides))
        width = element_bytes(element_on(str(choices.get(tensor.dtype, tensor.dtype)), self.target.name))
        fewest = elements_spanned([n.least for n in shape], [n.least for n in strides])
        return [width * fewest, width * elements_spanned([n.greatest for n in shape], [n.greatest for n in strides])]


def _all_choices(contract: Contract) -> Iterator[Choices]:
    optional = [name for name, tensor in contract.tensors.items() if tensor.optional]
    for flags in itertools.product((False, True), repeat=len(optional)):
        given: Choices = dict(zip(optional, flags, strict=True))
        used = {tensor.dtype for name, tensor in contract.tensors.items() if given.get(name, True)}
        variables = {name: dtypes for name, dtypes in contract.dtypes.items() if name in used}
        for dtypes in itertools.product(*variables.values()):
            yield dict(zip(variables, dtypes, strict=True)) | given


def _unserved_choices(row: OpRow, choices: Choices, target: str) -> list[str]:
    """The names among `choices` whose values the row is not for."""

    def resolved(choice: str | bool) -> str | bool:
        return element_on(choice, target) if isinstance(choice, str) else choice

    return [n for n, allowed in row.only.items() if n in choices and resolved(choices[n]) not in map(resolved, allowed)]


def _evaluate(
    how: Callable[[Shape, str, Config], _T], setting: Setting, row: OpRow, region: Shape, fixed: Config
) -> _T:
    """Apply `how` to an expression, and turn its failure into a ManifestError."""
    text, known = setting.value, {*region, *fixed}
    for name in sorted(parse_formula(text)[1] - known):
        where = f", which the row ({row.name}) does not set" if row.name else ""
        remedy = did_you_mean(name, known, "name a size, a key of the table, or one of the `constants` above")
        raise fatal("not-found", setting.at, f"unknown name `{name}` in `{text}`{where}", remedy, name=name)
    try:
        return how(region, text, fixed)
    except _FAULTS as error:
        _check_row_values(row, text)
        cause = f"cannot evaluate `{text}` at {show_region(region)}: {error}"
        raise fatal("invalid-value", setting.at, cause, "change it, or narrow `shapes`", value=text) from None


def _check_row_values(row: OpRow, text: str) -> None:
    """Report a row's value that is not an integer, as the likely reason why an expression that reads it failed."""
    for name in sorted(parse_formula(text)[1] & row.values.keys()):
        if not isinstance(row.values[name], int):
            cause = f"`{name}` is {show_value(row.values[name])} in this row ({row.name}), and `{text}` cannot use that"
            raise fatal("invalid-value", row.at, cause, "write a whole number, with no quotes and no point", name=name)


def _interval(region: Shape, text: str, fixed: Config) -> Interval:
    return interval_of(text, fixed | {n: around(region[n].parts) for n in parse_formula(text)[1] & region.keys()})


def _surely_true(region: Shape, text: str, fixed: Config) -> bool:
    try:
        return bool(_interval(region, text, fixed).least > 0)
    except _FAULTS:
        return False
