"""The arithmetic of shape expressions. It is parsed as Python, and never evaluated as Python."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

Formula = Callable[[Mapping[str, Any]], Any]

_MAX_LENGTH = 200
_OPERATORS: dict[type | str, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: lambda *conditions: all(conditions),
    ast.Or: lambda *conditions: any(conditions),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
}
OPERATIONS = _OPERATORS | FUNCTIONS


@cache
def parse_formula(text: str) -> tuple[Formula, frozenset[str]]:
    """Parse an expression into a function and the variables that it reads. Commas make a tuple. Raises ValueError."""
    return parse_with(text, OPERATIONS)


def parse_with(text: str, operations: Mapping[type | str, Callable[..., Any]]) -> tuple[Formula, frozenset[str]]:
    """Parse an expression, with the given implementation of each of OPERATIONS."""
    names: set[str] = set()

    def walk(node: ast.expr) -> Formula:
        match node:
            case ast.Constant(value=int() | float() as number):
                return lambda _: number
            case ast.Name(id=name):
                names.add(name)
                return operator.itemgetter(name)
            case ast.Tuple(elts=items):
                return _tuple_of(items, list(map(walk, items)))
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]) if (
                type(op) in operations
            ):
                return apply(operations[type(op)], [left, right])
            case ast.UnaryOp(op=unary, operand=operand) if type(unary) in operations:
                return apply(operations[type(unary)], [operand])
            case ast.BoolOp(op=connective, values=conditions):
                return apply(operations[type(connective)], conditions)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in operations:
                return apply(operations[name], arguments)
        raise ValueError(f"`{ast.unparse(node)}` is not arithmetic")

    def apply(function: Callable[..., Any], nodes: list[ast.expr]) -> Formula:
        parts = list(map(walk, nodes))
        return lambda values: function(*[part(values) for part in parts])

    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
    try:
        return walk(ast.parse(text.strip(), mode="eval").body), frozenset(names)
    except SyntaxError as error:
        raise ValueError(error.msg) from None


def _tuple_of(nodes: list[ast.expr], parts: list[Formula]) -> Formula:
    """Make a tuple's formula. It runs for every tensor of every call, so constants are filled in once."""
    fixed = [node.value if isinstance(node, ast.Constant) else None for node in nodes]
    varying = [(at, part) for at, part in enumerate(parts) if fixed[at] is None]

    def make(values: Mapping[str, Any]) -> tuple[Any, ...]:
        items = fixed.copy()
        for at, part in varying:
            items[at] = part(values)
        return tuple(items)

    return make
