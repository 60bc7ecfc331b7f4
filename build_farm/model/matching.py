"""The matcher: whether a built variant may serve a call. It is shared by the loader, serving, ops and `diff`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from build_farm.model.arguments import Argument, Constant, Group, Type, parse_type, show_argument
from build_farm.model.values import Value, element_bytes, from_float, value_key

# A rank is the sum of these costs.
EXACT = 0
_OTHER_TYPE = 1  # The type holds the value, but is not the default i32 or fp32.
_UNUSED_FACT = 20  # The variant does not use the argument's alignment, small size or known value.
_DYNAMIC = 5  # A constexpr is passed at run time.
_INTEGER_AS_FLOAT = 100
OTHER_SETTINGS = 10_000  # It was compiled with other settings, which do not change its results.


class Observed(Struct, frozen=True):
    """What the loader can see of a value that is passed to it. No JIT has given it a type, so several may fit."""

    kind: Literal["pointer", "integer", "float", "bool", "descriptor", "tuple", "none"]
    # A scalar's value, a tuple's items, or a descriptor's block shape.
    value: Any = None
    # Empty and 0 where they are unknown.
    element: str = ""
    width: int = 0
    aligned: bool = False
    small: bool = False

    def __str__(self) -> str:
        if self.kind == "pointer":
            element = self.element or (f"({self.width}-byte)" if self.width else "?")
            return f"*{element}{':16' if self.aligned else ''}{':small' if self.small else ':large'}"
        if self.kind == "descriptor":
            return f"tensordesc<{self.element}{list(self.value)}>"
        return f"({', '.join(map(str, self.value))})" if self.kind == "tuple" else repr(self.value)


class Mismatch(Struct, frozen=True):
    """Why a variant may not serve a call: the positions of the arguments that break its assumptions."""

    positions: tuple[int, ...]

    def reasons(
        self, names: Sequence[str], built: Sequence[Argument], call: Sequence[Argument | Observed]
    ) -> list[str]:
        """Describe each position, given the parameters' names and what was passed to `match`."""
        shown = [str(given) if isinstance(given, Observed) else show_argument(given) for given in call]
        return [f"`{names[at]}` is {shown[at]}, and was built as {show_argument(built[at])}" for at in self.positions]


def match(built: Sequence[Argument], call: Sequence[Argument | Observed], *, exact: bool = False) -> int | Mismatch:
    """Rank a variant for a call. Lower is better, and EXACT means that it uses all that is known of the call.

    An `Argument` is served only by its own type, and an `Observed` value by any type that holds it.
    With `exact`, a less specialized argument is a mismatch too.
    """
    ranks = list(map(_rank, built, call))
    wrong = [at for at, rank in enumerate(ranks) if rank is None or (exact and rank)]
    wrong += range(len(ranks), max(len(built), len(call)))
    return Mismatch(tuple(wrong)) if wrong else sum(filter(None, ranks))


def differing_settings(built: Mapping[str, str], wanted: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*built, *wanted} if built.get(name) != wanted.get(name))


def integer_range(element: str) -> range:
    bits = int(element[1:])
    return range(-(1 << bits - 1), 1 << bits - 1) if element[0] == "i" else range(1 << bits)


def _rank(built: Argument, given: Argument | Observed) -> int | None:
    match built, given:
        case Constant(), Constant(value) | Observed("integer" | "bool" | "none", value):
            return EXACT if _same(built.value, value) else None
        case Constant(), Observed("float", value):
            return EXACT if _same(built.value, from_float(value)) else None
        case str(), Constant(value) | Observed("integer", value) if (values := parse_type(built).values) is not None:
            return _DYNAMIC if type(value) is int and value in values else None
        case str(), _ if parse_type(built).values is not None:
            return _DYNAMIC if built == given else None
        case str(), str():
            assumed, actual = parse_type(built), parse_type(given)
            # `*k` marks a read-only pointer, which is passed like any other.
            if assumed.base.replace("*k", "*") == actual.base.replace("*k", "*"):
                return _with_hints(EXACT, assumed, actual.aligned, actual.size == "small")
        case str(), Observed():
            assumed = parse_type(built)
            if (cost := _type_cost(assumed, given)) is not None:
                is_scalar = given.kind in ("integer", "float", "bool")
                return _with_hints(cost + _UNUSED_FACT if is_scalar else cost, assumed, given.aligned, given.small)
        case "i32", Constant(value) if _same(value, 1):  # The JIT compiles in an integer that equals 1.
            return _UNUSED_FACT
        case Group(), Group(items) | Observed("tuple", items):
            rank = match(built.items, items)
            if isinstance(rank, int) and (isinstance(given, Observed) or given.fields == built.fields):
                return rank
    return None


def _same(first: Value, second: Value) -> bool:
    return first == second if type(first) is type(second) is int else value_key(first) == value_key(second)


def _with_hints(cost: int, assumed: Type, aligned: bool, small: bool) -> int | None:
    hints = [(assumed.aligned, aligned), (assumed.size == "small", small)]
    return None if (True, False) in hints else cost + _UNUSED_FACT * hints.count((False, True))


def _type_cost(type_: Type, given: Observed) -> int | None:
    """Return the cost of passing a value as this type, or None if the type cannot hold it."""
    match type_.kind, given.kind:
        case "pointer", "pointer" if given.element in ("", type_.element):
            return EXACT if given.width in (0, element_bytes(type_.element)) else None
        case "pointer", "integer" if given.value in integer_range("u64"):
            return _OTHER_TYPE
        case "integer", "integer" if given.value in integer_range(type_.element):
            return EXACT if type_.element == "i32" else _OTHER_TYPE
        case ("float", "float") | ("bool", "bool"):
            return EXACT if type_.element in ("fp32", "u1") else _OTHER_TYPE
        case "float", "integer":
            return _INTEGER_AS_FLOAT
        case "descriptor", "descriptor" if (type_.element, type_.block) == (given.element, given.value):
            return EXACT
    return None
