"""The arithmetic of shape expressions. It is parsed as Python, and never evaluated as Python."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

Formula = Callable[[Mapping[str, Any]], Any]

_MAX_LENGTH = 200
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda n: 1 << max(n - 1, 0).bit_length(),
}


@cache
def parse_formula(text: str) -> tuple[Formula, frozenset[str]]:
    """The formula and the variables that it reads. Commas make a tuple. Raises ValueError."""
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
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], [left, right])
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return apply(operator.neg, [operand])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in FUNCTIONS:
                return apply(FUNCTIONS[name], arguments)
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
    """A shape is made for every tensor of every call, so its fixed extents are filled in once."""
    fixed = [node.value if isinstance(node, ast.Constant) else None for node in nodes]
    varying = [(at, part) for at, part in enumerate(parts) if fixed[at] is None]

    def make(values: Mapping[str, Any]) -> tuple[Any, ...]:
        items = fixed.copy()
        for at, part in varying:
            items[at] = part(values)
        return tuple(items)

    return make
