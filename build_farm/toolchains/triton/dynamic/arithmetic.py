"""Finds the values of dynamic constexprs for which Python's arithmetic and the GPU's agree.

The JIT computes in Python whatever follows from constexprs alone. There nothing overflows, `//` and `%` round down, and
a float has 64 bits. This follows those values through the front end's IR, on every branch, as intervals.
"""

import operator
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

_NAME = r"%[\w.$#-]+"
_SYMBOL = r'@("[^"]*"|[\w.$-]+)'
_OPERATION = re.compile(rf"\s*(?:((?:{_NAME}(?::\d+)?(?:, )?)+) = )?\"?([a-z_]+\.[\w.]+)\"?(.*)")
_CORNERS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": operator.floordiv,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.minsi": min,
    "arith.maxsi": max,
}
_CASTS = ("arith.extsi", "arith.extui", "arith.sitofp", "arith.uitofp", "arith.extf", "arith.truncf", "arith.bitcast")
_BITWISE = ("arith.andi", "arith.ori", "arith.xori")
# The least value is the first of these that is safe. The loader treats each value below it as a class of its own.
_LEAST_VALUES = (*range(17), 32, 64, 128, 256, 512, 1024)


class NotDynamicError(Exception):
    pass


class _DiffersError(NotDynamicError):
    """For some values, and perhaps not for others."""


class _Known(NamedTuple):
    """A scalar that the JIT may know at compile time. Any other value is None."""

    low: int
    high: int
    is_dynamic: bool


class _Operation(NamedTuple):
    name: str
    results: list[str]
    operands: list[str]
    text: str


class Program:
    def __init__(self, text: str, dynamic: Collection[str]) -> None:
        """`text` is a module with its locations, before any pass."""
        self._locations = dict(re.findall(r"^(#loc\d*) = (.*)", text, re.MULTILINE))
        self._functions: dict[str, tuple[list[str], list[_Operation]]] = {}
        self._arguments: list[bool] = []
        operations: list[_Operation] = []
        for line in text.splitlines():
            if match := re.match(rf"\s*tt\.func (\w+) {_SYMBOL}\((.*)", line):
                parts = re.split(rf"({_NAME}): ", match[3])
                self._functions[match[2]] = (parts[1::2], operations := [])
                if match[1] == "public":
                    self._entry = match[2]
                    self._arguments = [any(f'loc("{name}"' in part for name in dynamic) for part in parts[2::2]]
            elif match := _OPERATION.match(line):
                operands = re.findall(_NAME, re.sub(r'"[^"]*"', "", match[3]))
                operations.append(_Operation(match[2], _result_names(match[1] or ""), operands, match[3]))
                operations += [_Operation("{", [], [], "")] if line.endswith("{") else []
            elif line.lstrip().startswith("^"):  # A block's arguments are run-time values.
                operations.append(_Operation("^", re.findall(_NAME, line), [], ""))
            elif line.lstrip().startswith("}") != line.endswith("{"):  # `} else {` stays in its operation.
                operations.append(_Operation("{" if line.endswith("{") else "}", [], [], ""))
        if sum(self._arguments) != len(dynamic):
            raise NotDynamicError("this version of Triton does not name the kernel's parameters in its IR")

    def safe_values(self) -> range:
        """The least safe value and those above it, up to a power of two. Raises NotDynamicError if there is none."""
        least = next((low for low in _LEAST_VALUES if self._is_safe(low, (1 << low.bit_length()) - 1)), None)
        if least is None:
            self._run(least := 1, 1)  # This raises, with the line at fault.
        stops = (1 << bits for bits in range(31, least.bit_length() - 1, -1))
        return range(least, next(stop for stop in stops if self._is_safe(least, stop - 1)))

    def _is_safe(self, low: int, high: int) -> bool:
        try:
            self._run(low, high)
        except _DiffersError:
            return False
        return True

    def _run(self, low: int, high: int) -> None:
        self._call(self._entry, [_Known(low, high, True) if is_dynamic else None for is_dynamic in self._arguments])

    def _call(self, symbol: str, arguments: Sequence[_Known | None]) -> list[_Known | None]:
        parameters, operations = self._functions[symbol]
        values = dict(zip(parameters, arguments, strict=True))
        returns: list[list[_Known | None]] = []
        # Each open region's operation, and what its branches have yielded.
        regions: list[tuple[_Operation, list[list[_Known | None]]]] = []
        previous = operations[0]
        for operation in operations:
            operands = [values.get(name) for name in operation.operands]
            results: list[_Known | None] = []
            if operation.name == "{":
                regions.append((previous, []))
            elif operation.name == "}" and regions:
                operation, yields = regions.pop()
                if operation.name == "scf.if" and (condition := values.get(operation.operands[0])):
                    results = [_either(branches, condition.is_dynamic) for branches in zip(*yields, strict=True)]
            elif operation.name == "scf.yield":
                regions[-1][1].append(operands)
            elif operation.name == "tt.return":
                returns.append(operands)
            elif operation.name == "tt.call" and _any_dynamic(operands):
                results = self._call(re.findall(_SYMBOL, operation.text)[0], operands)
            elif operation.name.startswith(("arith.", "math.")):
                results = [self._evaluate(operation, operands)]
            # A name may be used again in another region, so each definition must replace the last.
            values |= dict.fromkeys(operation.results) | dict(zip(operation.results, results, strict=False))
            values |= dict.fromkeys(re.findall(rf"({_NAME}) = ", operation.text))
            previous = operation
        return [_either(column, True) for column in zip(*returns, strict=True)]

    def _evaluate(self, operation: _Operation, operands: Sequence[_Known | None]) -> _Known | None:
        name, known = operation.name, [operand for operand in operands if operand]
        if name == "arith.constant":
            literal = operation.text.split()[0]
            value = int(literal) if re.fullmatch(r"-?\d+", literal) else int(literal == "true")
            return None if literal.startswith("dense") else _Known(value, value, False)
        if name == "arith.select" and operands[0]:
            return _either(operands[1:], _any_dynamic(operands))
        if len(known) < len(operands) or not (_any_dynamic(known) or name in _CASTS):
            return None
        first, last = known[0], known[-1]
        if name in _CASTS:
            self._require(first.low >= 0 or "ui" not in name or not first.is_dynamic, operation, "casts a negative")
            return first
        if name == "arith.trunci":  # Only an explicit cast gives this, which the JIT compiles too.
            return None
        if name == "arith.cmpi":
            is_signed = not operation.text.lstrip().startswith("u")
            self._require(is_signed or min(first.low, last.low) >= 0, operation, "compares as unsigned")
            return _Known(0, 1, True)
        if name not in (*_CORNERS, *_BITWISE, "arith.remsi"):
            raise NotDynamicError(f"{self._place(operation)} would compute in other types than with a constant")
        return self._integer_result(operation, first, last)

    def _integer_result(self, operation: _Operation, first: _Known, last: _Known) -> _Known:
        name, bits = operation.name, int(re.findall(r": i(\d+)", operation.text)[0])
        if name in ("arith.divsi", "arith.remsi"):
            self._require(first.low >= 0 and last.low > 0, operation, "may divide a negative number, or by zero")
        if name in ("arith.shli", "arith.shrsi"):
            self._require(last.low >= 0 and last.high < bits, operation, "may shift too far")
        if name in _BITWISE:
            top = 1 << max(abs(end) for end in (*first[:2], *last[:2])).bit_length()
            return _Known(0 if min(first.low, last.low) >= 0 else -top, top - 1, True)
        if name == "arith.remsi":
            return _Known(0, min(first.high, last.high - 1), True)
        corners = [_CORNERS[name](a, b) for a in first[:2] for b in last[:2]]
        limits = range(2) if bits == 1 else range(-(1 << bits - 1), 1 << bits - 1)
        self._require(min(corners) in limits and max(corners) in limits, operation, "may overflow")
        return _Known(min(corners), max(corners), True)

    def _require(self, condition: bool, operation: _Operation, otherwise: str) -> None:
        if not condition:
            raise _DiffersError(f"{self._place(operation)} {otherwise}, where Python's result would differ")

    def _place(self, operation: _Operation) -> str:
        text = operation.text
        while not (match := re.search(r'"([^"]+)":(\d+)', text)):
            if not (aliases := re.findall(r"#loc\d*", text)):
                return f"an `{operation.name}`"
            text = self._locations[aliases[0]]
        return f"{shown_path(match[1])}:{match[2]}"


def shown_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative


def _result_names(text: str) -> list[str]:
    groups = re.findall(rf"({_NAME})(?::(\d+))?", text)
    return [f"{name}#{at}" if count else name for name, count in groups for at in range(int(count or 1))]


def _any_dynamic(values: Sequence[_Known | None]) -> bool:
    return any(value and value.is_dynamic for value in values)


def _either(values: Sequence[_Known | None], is_dynamic: bool) -> _Known | None:
    """One of several values. A run-time one among them is left out, since the JIT may have taken another."""
    known = [value for value in values if value]
    if not known:
        return None
    return _Known(min(item.low for item in known), max(item.high for item in known), is_dynamic or _any_dynamic(known))
