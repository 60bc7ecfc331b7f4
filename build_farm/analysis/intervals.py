"""Interval arithmetic: bounds an expression over whole ranges of its variables, without trying each value."""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from typing import Any, NamedTuple

from build_farm.model.shapes.expressions import FUNCTIONS, Formula, parse_with


class Interval(NamedTuple):
    """Bounds on a set of values. All are multiples of `factor`, which is None if some may be fractional."""

    least: Any
    greatest: Any
    factor: int | None

    @property
    def is_exact(self) -> bool:
        return bool(self.least == self.greatest)


def exactly(number: object) -> Interval:
    if isinstance(number, Interval):
        return number
    if not isinstance(number, int | float):
        raise TypeError(f"{number!r} is not a number")
    return Interval(number, number, abs(number) if isinstance(number, int) else None)


def joined(intervals: Iterable[Interval]) -> Interval:
    leasts, greatests, factors = zip(*intervals, strict=True)
    return Interval(min(leasts), max(greatests), None if None in factors else math.gcd(*factors))


def around(values: Iterable[range]) -> Interval:
    return joined(Interval(part[0], part[-1], math.gcd(*part[:2])) for part in values)


def interval_of(text: str, variables: Mapping[str, Any]) -> Interval:
    """Bound an expression whose variables are Intervals or numbers. Raises ArithmeticError, TypeError or ValueError."""
    return exactly(_parsed(text)(variables))


@cache
def _parsed(text: str) -> Formula:
    return parse_with(text, _OPERATIONS)[0]


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval, factor: int | None) -> Interval:
    """Bound a function that is monotonic in each argument."""
    values = [function(x, y) for x in a[:2] for y in b[:2]]
    return Interval(min(values), max(values), factor)


def _monotonic(function: Callable[[Any, Any], Any]) -> Callable[..., Interval]:
    return lambda *terms: reduce(lambda a, b: _corners(function, a, b, joined((a, b)).factor), terms)


def _product(a: Interval, b: Interval) -> Interval:
    return _corners(operator.mul, a, b, None if a.factor is None or b.factor is None else a.factor * b.factor)


def _divisor(b: Interval) -> Interval:
    if b.least <= 0 <= b.greatest:
        raise ZeroDivisionError("it may divide by zero")
    return b


def _integer_quotient(function: Callable[[Any, Any], Any]) -> Callable[[Interval, Interval], Interval]:
    def divide(a: Interval, b: Interval) -> Interval:
        if a.factor is None or b.factor is None:
            return _corners(function, a, _divisor(b), None)
        divides = _divisor(b).is_exact and a.factor % b.factor == 0
        return _corners(function, a, b, a.factor // b.factor if divides else 1)

    return divide


def _remainder(a: Interval, b: Interval) -> Interval:
    if _divisor(b).is_exact and a.is_exact:
        return exactly(a.least % b.least)
    if b.is_exact and a.factor is not None and b.factor and a.factor % b.factor == 0:
        return exactly(0)
    return joined((exactly(0), b._replace(factor=joined((a, b)).factor)))


def _truth(always: bool, never: bool) -> Interval:
    return Interval(int(always), int(not never), 1)


def _less(a: Interval, b: Interval) -> Interval:
    return _truth(a.greatest < b.least, a.least >= b.greatest)


def _equal(a: Interval, b: Interval) -> Interval:
    return _truth(a.is_exact and a[:2] == b[:2], a.greatest < b.least or b.greatest < a.least)


def _not(a: Interval) -> Interval:
    return _equal(a, exactly(0))


def _power_of_2(a: Interval) -> Interval:
    least, greatest = map(FUNCTIONS["next_power_of_2"], a[:2])
    return Interval(least, greatest, least)


_RULES: dict[type | str, Callable[..., Interval]] = {
    ast.Add: _monotonic(operator.add),
    ast.Sub: _monotonic(operator.sub),
    ast.Mult: _product,
    ast.Div: lambda a, b: _corners(operator.truediv, a, _divisor(b), None),
    ast.FloorDiv: _integer_quotient(operator.floordiv),
    ast.Mod: _remainder,
    ast.Eq: _equal,
    ast.NotEq: lambda a, b: _not(_equal(a, b)),
    ast.Lt: _less,
    ast.LtE: lambda a, b: _not(_less(b, a)),
    ast.Gt: lambda a, b: _less(b, a),
    ast.GtE: lambda a, b: _not(_less(a, b)),
    ast.USub: lambda a: Interval(-a.greatest, -a.least, a.factor),
    ast.Not: _not,
    ast.And: lambda *terms: _not(_monotonic(max)(*map(_not, terms))),
    ast.Or: lambda *terms: _not(_monotonic(min)(*map(_not, terms))),
    "min": _monotonic(min),
    "max": _monotonic(max),
    "ceil": lambda a: Interval(math.ceil(a.least), math.ceil(a.greatest), a.factor or 1),
    "sqrt": lambda a: Interval(math.sqrt(a.least), math.sqrt(a.greatest), None),
    "cdiv": _integer_quotient(FUNCTIONS["cdiv"]),
    "next_power_of_2": _power_of_2,
}


def _accepting_numbers(rule: Callable[..., Interval]) -> Callable[..., Interval]:
    return lambda *terms: rule(*map(exactly, terms))


_OPERATIONS = {name: _accepting_numbers(rule) for name, rule in _RULES.items()}
