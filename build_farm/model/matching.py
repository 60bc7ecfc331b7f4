"""The matcher: whether a built variant may serve a call. It is shared by the loader, serving, ops and `diff`."""

from collections.abc import Sequence

from msgspec import Struct

from build_farm.model.arguments import Argument, Constant, Group, parse_type
from build_farm.model.values import value_key

EXACT = 0


class Mismatch(Struct, frozen=True):
    """Why a variant may not serve a call: the positions of the arguments that break its assumptions."""

    positions: tuple[int, ...]


def match(built: Sequence[Argument], call: Sequence[Argument]) -> int | Mismatch:
    """Rank a variant for a call: the number of true assumptions that it does not make. Lower is better."""
    ranks = list(map(_rank, built, call))
    wrong = [at for at, rank in enumerate(ranks) if rank is None]
    wrong += range(len(ranks), max(len(built), len(call)))
    return Mismatch(tuple(wrong)) if wrong else sum(filter(None, ranks))


def _rank(built: Argument, given: Argument) -> int | None:
    if isinstance(built, Group):
        rank = match(built.items, given.items) if isinstance(given, Group) and built.fields == given.fields else None
        return rank if isinstance(rank, int) else None
    if isinstance(built, Constant):
        return EXACT if value_key(built) == value_key(given) else None
    if not isinstance(given, str):
        # The JIT compiles in an integer that equals 1; any i32 variant can be passed it.
        return 1 if built == "i32" and value_key(given) == value_key(Constant(1)) else None
    assumed, actual = parse_type(built), parse_type(given)
    hints = [(assumed.aligned, actual.aligned), (assumed.size == "small", actual.size == "small")]
    if assumed.base.replace("*k", "*") != actual.base.replace("*k", "*") or (True, False) in hints:
        return None
    return hints.count((False, True))
