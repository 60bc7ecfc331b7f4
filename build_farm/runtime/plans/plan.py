"""A launch plan as data: which calls it is for, and what to hand the driver. c_executor.c reads these tuples."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES
from build_farm.runtime.driver_call import DriverCall
from build_farm.runtime.facts import extent_of

SAME, INTEGER, REAL, TENSOR = range(4)
# A guard's `aligned` and `small` are 0, 1 or this.
EITHER = -1
INT64 = range(-(2**63), 2**63)
MOST_ARGUMENTS, MOST_BYTES = 128, 4096


class Guard(NamedTuple):
    """What one argument must be."""

    kind: int
    type: type
    # SAME: the value. TENSOR: the dtype.
    value: Any = None
    # INTEGER: the least and the greatest value. REAL: bounds that are left out. TENSOR: `low` is the least address.
    low: float = 0
    high: float = 0
    aligned: int = EITHER
    small: int = EITHER
    # A tensor's shape, strides and device.
    layout: tuple[Any, ...] | None = None
    # The capsule of DLPack's C exchange API, through which C reads such a tensor faster than through its attributes.
    exchange: Any = None


class Conditions(NamedTuple):
    """What must still hold of the process."""

    # A namespace, a name, and the very object that `namespace.get(name)` must return.
    variables: tuple[tuple[dict[str, Any], str, Any], ...] = ()
    # An object, and a copy that it must equal.
    unchanged: tuple[tuple[Any, Any], ...] = ()
    checks: tuple[Callable[[], bool], ...] = ()


class Plan(NamedTuple):
    """A call's values are numbered: those given by position, those given by keyword, and those that it allocates."""

    positional: int
    keywords: tuple[str, ...]
    guards: tuple[Guard, ...]
    device: int
    # None on a machine with one GPU.
    current_device: Callable[[], int] | None
    current_stream: Callable[[int], int]
    call: DriverCall
    # The values that go into the call's template: each one's number, `struct` code and offset.
    slots: tuple[tuple[int, str, int], ...]
    # What a grid function gets: this mapping, with each value under its name, if it has one.
    meta: dict[str, Any] = {}  # noqa: RUF012
    meta_names: tuple[str | None, ...] = ()
    # Used in place of the caller's grid.
    grid: tuple[int, ...] | None = None
    # The number of the value that is the stream.
    stream: int = -1
    conditions: Conditions = Conditions()
    # Two tensors that must not overlap: each one's number and bytes.
    disjoint: tuple[tuple[int, int, int, int], ...] = ()
    # Takes the value `like`, and returns the outputs. They are then the result: one alone, or a tuple.
    allocate: Callable[[Any], tuple[Any, ...]] | None = None
    like: int = 0
    # Called after each launch, to count it.
    after: Callable[[], None] | None = None
    result: Any = None

    @property
    def calls(self) -> tuple[Any, ...]:
        return self[:4]


def same(value: Any) -> Guard:
    """An int, a str or a float is compared by value, and anything else by identity."""
    return Guard(SAME, type(value), value)


def integer(value: int, within: range, apart: Collection[float], *, by_alignment: bool) -> Guard:
    """The integers of `within` that lie between the same two of `apart` as this one."""
    if value in apart or value not in INT64:
        return same(value)
    aligned = value % ALIGNMENT == 0
    bounds = [math.floor(item) for item in apart if not by_alignment or (item % ALIGNMENT == 0) == aligned]
    low = max([within.start, INT64.start, *(item + 1 for item in bounds if item < value)])
    high = min([within.stop, INT64.stop, *(item for item in bounds if item > value)]) - 1
    return Guard(INTEGER, int, None, low, high, int(aligned) if by_alignment else EITHER)


def real(value: float, apart: Collection[float] = ()) -> Guard:
    """The finite floats that lie between the same two of `apart` as this one."""
    if value in apart or not math.isfinite(value):
        return same(value)
    low = max([-math.inf, *(float(item) for item in apart if item < value)])
    return Guard(REAL, float, None, low, min([math.inf, *(float(item) for item in apart if item > value)]))


def tensor(value: Any, *, by_alignment: bool, by_size: bool) -> Guard | None:
    """None for anything but a tensor on the GPU. Only the driver can give the address of pinned host memory."""
    if not (hasattr(value, "data_ptr") and hasattr(value, "dtype") and getattr(value, "is_cuda", True) is True):
        return None
    aligned = int(value.data_ptr() % ALIGNMENT == 0) if by_alignment else EITHER
    small = int(extent_of(value) <= SMALL_BYTES) if by_size else EITHER
    # A subclass inherits the capsule, and may yet answer otherwise. torch's own `Parameter` does not.
    kind = type(value)
    owner = kind.__base__ if (kind.__module__, kind.__name__) == ("torch.nn.parameter", "Parameter") else kind
    capsule = vars(owner).get("__dlpack_c_exchange_api__")
    exchange = capsule if type(capsule).__name__ == "PyCapsule" else None
    return Guard(TENSOR, kind, value.dtype, aligned=aligned, small=small, exchange=exchange)


def plain(value: Any) -> Guard | None:
    """Any other value of this one's Python type. A bool, a str and None are passed only as themselves."""
    if type(value) is int:
        return integer(value, INT64, (), by_alignment=False)
    if type(value) is float:
        return real(value)
    return same(value) if value is None or type(value) in (bool, str) else None


def stream(value: Any) -> Guard | None:
    """For the keyword `stream`, where only a raw handle or None will do."""
    if value is None:
        return same(value)
    return integer(value, INT64, [-1], by_alignment=False) if type(value) is int and value in INT64 else None


def make_plan(
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    guards: Sequence[Guard | None],
    call: DriverCall,
    passed: Sequence[tuple[int | None, Any]],
    device: int,
    context: Any,
    takes_stream: bool = False,
    **rest: Any,
) -> Plan | None:
    """Return the plan for a call that has just been launched, or None if only the general path can take it.

    For each of the call's slots, `passed` has the number of the value that fills it, if any, and what filled it now.
    """
    known = [guard for guard in guards if guard]
    if len(known) < max(len(guards), len(arguments) + len(keywords)):
        return None
    if max(len(known), len(call.offsets)) > MOST_ARGUMENTS or len(call.template) > MOST_BYTES:
        return None
    if takes_stream and keywords.get("stream") is not None:
        rest["stream"] = len(arguments) + list(keywords).index("stream")
    slots, constants = [], {}
    for at, (number, value) in enumerate(passed):
        code, offset = call.codes[at], call.offsets[at]
        if number is None or known[number].kind == SAME:
            if type(value) not in (bool, int, float, bytes, type(None)):
                return None
            constants[at] = 0 if value is None else value
            continue
        guard = known[number]
        if guard.kind == INTEGER and (values := call.integers(code)):
            low, high = max(guard.low, values[0]), min(guard.high, values[-1])
            known[number] = guard._replace(low=low, high=high)
        elif code not in ("Q" if guard.kind == TENSOR else "fd"):
            return None
        slots.append((number, code, offset))
    where = (device, context.device if call.driver.device_count() > 1 else None, context.stream)
    return Plan(len(arguments), tuple(keywords), tuple(known), *where, call.holding(constants), tuple(slots), **rest)
