"""Walking every call that a contract accepts to its row, on one target, and noting where that fails."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from build_farm.analysis.intervals import Interval, around, interval_of, joined
from build_farm.manifest.fields import Fields
from build_farm.model.arguments import SMALL_BYTES
from build_farm.model.errors import Position, Problem, did_you_mean
from build_farm.model.expressions import parse_formula
from build_farm.model.manifest import Setting
from build_farm.model.ops import Choices, Contract, Tensor, element_on, elements_spanned, show_choices, variables_of
from build_farm.model.targets import Target
from build_farm.model.values import Config, element_bytes, show_value, value_key
from build_farm.planner.ops.regions import Region, by_rules, by_value, show_region
from build_farm.planner.ops.rules import Rule

MAX_CASES = 100_000
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_FAULTS = (ArithmeticError, AttributeError, TypeError, ValueError)


@dataclass(frozen=True)
class Written:
    """An op as its manifest has it. The value of each setting is an expression, but in `literals`."""

    name: str
    at: Position
    contract: Contract
    passed: dict[str, Setting]
    # The parameters that are passed as 64 bits, however small their values.
    wide: set[str]
    constants: dict[str, Setting]
    literals: dict[str, Setting]
    requires: tuple[Setting, ...]
    grid: tuple[Setting, ...]

    def names_read(self) -> set[str]:
        expressions = (*self.passed.values(), *self.constants.values(), *self.requires, *self.grid)
        return {name for setting in expressions for name in parse_formula(setting.value)[1]}


@dataclass(frozen=True)
class Reached:
    """Some accepted call comes to this."""

    rule: Rule
    choices: Choices
    constants: Config
    large: bool


class _UnmetError(Exception):
    def __init__(self, at: Position, cause: str, remedy: str) -> None:
        self.problem = Problem(at, cause, remedy)


class Coverage:
    def __init__(self, op: Written, target: Target, fields: Fields) -> None:
        self.reached: dict[tuple[Rule, str], Reached] = {}
        # What each number that the kernel is passed can be, over all calls.
        self.numbers: dict[str, Interval] = {}
        self._op = op
        self._target = target
        self._fields = fields

    def walk(self, rules: Sequence[Rule]) -> None:
        op, troubled = self._op, set()
        regions = ({n: tuple(values.parts) for n, values in p.items()} for p in op.contract.covers)
        parts = (part for region in regions for part in by_rules(region, rules))
        for (region, holding), choices in itertools.product(parts, list(_all_choices(op.contract))):
            try:
                self._follow(self._rule_for(region, holding, choices), region, choices)
            except _UnmetError as unmet:
                # One example for each place is enough.
                if unmet.problem.at not in troubled:
                    troubled.add(unmet.problem.at)
                    self._fields.problems.append(unmet.problem)

    def _rule_for(self, region: Region, holding: Sequence[Rule], choices: Choices) -> Rule:
        op, target = self._op, self._target.name
        if not holding:
            cause = f"`{op.name}` accepts {show_region(region)}, and no row serves that on {target}"
            raise _UnmetError(op.at, cause, "add a row, such as `any` in a default table, or narrow `shapes`")
        rank = max(rule.rank for rule in holding)
        bucket = [rule for rule in holding if rule.rank == rank]
        fitting = [rule for rule in bucket if not rule.refusal(choices, target)]
        if not fitting:
            rule = bucket[0]
            name = rule.refusal(choices, target) or ""
            asked = show_choices({name: choices[name]})
            served = " or ".join(show_choices({name: choice}) for choice in rule.only[name])
            cause = f"`{op.name}` accepts {asked}, but this row ({rule.name}) is only for {served}"
            remedy = f"add a row for {asked} at {show_region(region)}, or accept less"
            raise _UnmetError(rule.row.at, cause, remedy)
        first = fitting[0]
        for other in (rule for rule in fitting if rule.bounds != first.bounds or rule.values != first.values):
            cause = f"this row ({other.name}) and another ({first.name}) both serve {show_region(region)} on {target}"
            raise _UnmetError(other.row.at, cause, "keep one of the two, or pick one with `where`")
        return first

    def _follow(self, rule: Rule, whole: Region, choices: Choices) -> None:
        op = self._op
        literals = {name: setting.value for name, setting in op.literals.items()}
        fixed = rule.values | literals | variables_of(op.contract, choices, self._target.name)
        states: list[tuple[Config, Region]] = [({}, whole)]
        for name, setting in op.constants.items():
            states = [
                (constants | {name: value}, part)
                for constants, region in states
                for value, part in self._evaluated(by_value, setting, rule, region, fixed | constants)
            ]
            if len(states) + len(self.reached) > MAX_CASES:
                cause = f"with `{name}`, the op has over {MAX_CASES:,} cases"
                raise _UnmetError(setting.at, cause, "pass it at run time, or narrow `shapes`")
        for constants, region in states:
            self._check_row(rule, region, literals | constants, choices)
            self._check_requirements(rule, region, fixed | constants)
            self._check_numbers(rule, region, fixed | constants)
            for large in self._size_classes(region, choices):
                self.reached[rule, value_key((choices, constants, large))] = Reached(rule, choices, constants, large)

    def _evaluated(self, how: Any, setting: Setting, rule: Rule, region: Region, fixed: Config) -> Any:
        text, known = setting.value, {*region, *fixed}
        for name in sorted(parse_formula(text)[1] - known):
            where = f", which the row ({rule.name}) does not set" if rule.name else ""
            remedy = did_you_mean(name, known, "name a size, a key of the table, or one of the `constants` above")
            raise _UnmetError(setting.at, f"unknown name `{name}` in `{text}`{where}", remedy)
        try:
            return how(region, text, fixed)
        except _FAULTS as error:
            _blame_row(rule, text)
            cause = f"`{text}` cannot be worked out at {show_region(region)}: {error}"
            raise _UnmetError(setting.at, cause, "change it, or narrow `shapes`") from None

    def _check_row(self, rule: Rule, region: Region, constants: Config, choices: Choices) -> None:
        """A row that sets what the op sets too is for that value alone."""
        for name, own in rule.values.items():
            if name in constants and value_key(own) != value_key(constants[name]):
                call = " ".join(filter(None, [show_region(region), show_choices(choices)]))
                cause = (
                    f"`{self._op.name}` needs {name}={show_value(constants[name])} at {call}, "
                    f"but this row ({rule.name}) is only for {name}={show_value(own)}"
                )
                raise _UnmetError(rule.row.at, cause, "accept less, or `ignore` the key if the row suits any value")

    def _check_requirements(self, rule: Rule, region: Region, fixed: Config) -> None:
        for setting in self._op.requires:
            if self._evaluated(_surely_true, setting, rule, region, fixed):
                continue
            for holds, part in self._evaluated(by_value, setting, rule, region, fixed):
                if not holds:
                    under = f" under this row ({rule.name})" if rule.name else ""
                    cause = f"`{self._op.name}` requires `{setting.value}`, which fails{under} at {show_region(part)}"
                    raise _UnmetError(rule.row.at if rule.name else setting.at, cause, "mend that, or narrow `shapes`")

    def _check_numbers(self, rule: Rule, region: Region, fixed: Config) -> None:
        for name, setting in self._op.passed.items():
            if setting.value not in self._op.contract.arguments:
                interval = self._evaluated(_interval, setting, rule, region, fixed)
                self.numbers[name] = joined([interval, self.numbers.get(name, interval)])
                if interval.factor is not None and not -(2**63) <= interval.least <= interval.greatest < 2**63:
                    raise _UnmetError(setting.at, f"`{setting.value}` may not fit 64 bits", "narrow `shapes`")
        for setting, most in zip(self._op.grid, _GRID_LIMITS, strict=False):
            interval = self._evaluated(_interval, setting, rule, region, fixed)
            if interval.factor is None:
                _blame_row(rule, setting.value)
                raise _UnmetError(setting.at, f"`{setting.value}` may be no whole number", "divide with // or cdiv")
            if interval.least < 0 or interval.greatest > most:
                under = f" under the row ({rule.name})" if rule.name else ""
                reach = f"{interval.least if interval.least < 0 else interval.greatest:,}"
                cause = f"`{setting.value}` may reach {reach}{under}, and this axis of a grid takes 0 to {most:,}"
                raise _UnmetError(setting.at, cause, "narrow `shapes`, or put it on the first axis")

    def _size_classes(self, region: Region, choices: Choices) -> set[bool]:
        if self._target.backend == "cuda":
            return {False}
        given = [tensor for name, tensor in self._op.contract.tensors.items() if choices.get(name, True)]
        spans = [self._span(tensor, region, choices) for tensor in given]
        return {max(ends) > SMALL_BYTES for ends in zip(*spans, strict=True)}

    def _span(self, tensor: Tensor, region: Region, choices: Choices) -> list[int]:
        """The fewest and the most bytes from a tensor's start to its end."""
        shape, strides = ([_interval(region, text, {}) for text in texts] for texts in (tensor.shape, tensor.strides))
        width = element_bytes(element_on(str(choices.get(tensor.dtype, tensor.dtype)), self._target.name))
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


def _blame_row(rule: Rule, text: str) -> None:
    """An expression has failed. If it reads a value of the row that is no whole number, that is the likely cause."""
    for name in sorted(parse_formula(text)[1] & rule.values.keys()):
        if not isinstance(rule.values[name], int):
            cause = (
                f"`{name}` is {show_value(rule.values[name])} in this row ({rule.name}), and `{text}` cannot use that"
            )
            raise _UnmetError(rule.row.at, cause, "write a whole number, with no quotes and no point")


def _interval(region: Region, text: str, fixed: Config) -> Interval:
    return interval_of(text, fixed | {name: around(region[name]) for name in parse_formula(text)[1] & region.keys()})


def _surely_true(region: Region, text: str, fixed: Config) -> bool:
    try:
        return bool(_interval(region, text, fixed).least > 0)
    except _FAULTS:
        return False
