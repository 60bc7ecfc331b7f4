"""The executor of launch plans in Python. It does what c_executor.c does, for an install that could not compile that.

Each plan becomes a function, since a loop over its guards would cost more than the driver does. The source is made of
this module's text and of numbers, and never of anything that a store holds: every value reaches it as a variable.
"""

import math
import operator
import struct
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES
from build_farm.runtime.driver_call import STREAM_OFFSET
from build_farm.runtime.facts import extent_of

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Guard, Plan

# A call tries each in turn.
MOST_PLANS = 8
_NO = object()
_SOURCE = """
def attempt(grid, arguments, named):
    if len(arguments) != positional or {keywords}:
        return no
    try:
        [{given}] = {unpacked}
        if not ({guards}):
            return no
        [{allocated}] = outputs = {allocate}
        if not ({rest}):
            return no
        grid = {grid}
        x, y, z = (*grid, 1, 1) if len(grid) == 1 else (*grid, 1) if len(grid) == 2 else grid
        if not (type(x) is type(y) is type(z) is int and x and y and z):
            return no
        stream = {stream}
        held = idle.pop() if idle else call.new_buffer()
        pack(held[0], 0, x * cluster, y, z, {packed})
    except Exception:  # Nothing has been launched, and the general path reports the error.
        return no
    if held[1](x, y, z, stream):
        return no
    idle.append(held)
    {after}
    return {result}
"""
_GRID = "grid if type(grid) is tuple else axes(grid(meta | {{{}}}) if callable(grid) else grid)"


class Executor:
    def __init__(self, fallback: Callable[..., Any] | None) -> None:
        self._fallback = fallback
        self.plans: tuple[tuple[Plan, Callable[..., Any]], ...] = ()

    def __call__(self, grid: Any, /, *arguments: Any, **named: Any) -> Any:
        for _, attempt in self.plans:
            if (result := attempt(grid, arguments, named)) is not _NO:
                return result
        return self._fallback and self._fallback(grid, *arguments, **named)


class _Scope(dict[str, Any]):
    def name(self, value: Any) -> str:
        self[name := f"k{len(self)}"] = value
        return name


def prepare(plan: "Plan") -> Callable[..., Any]:
    scope = _Scope(plan._asdict(), no=_NO, idle=[], cluster=plan.call.cluster, axes=_axes, extent=extent_of)
    given = plan.positional + len(plan.keywords)
    tests = [" and ".join(_tests(at, guard, scope)) for at, guard in enumerate(plan.guards)]
    rest = [*tests[given:], *_conditions(plan, scope)]
    rest += [f"not {-size} < p{at} - p{other} < {other_size}" for at, size, other, other_size in plan.disjoint]
    names = [f"a{at}" for at in range(len(plan.guards))]
    meta = ", ".join(f"{scope.name(name)}: a{at}" for at, name in enumerate(plan.meta_names) if name)
    source = _SOURCE.format(
        keywords="tuple(named) != keywords" if plan.keywords else "named",
        given=", ".join(names[:given]),
        unpacked="(*arguments, *named.values())" if plan.keywords else "arguments",
        guards=" and ".join(tests[:given]) or True,
        allocated=", ".join(names[given:]),
        allocate=f"allocate(a{plan.like})" if plan.allocate else "()",
        rest=" and ".join(rest) or True,
        grid=scope.name(plan.grid) if plan.grid else _GRID.format(meta),
        stream="current_stream(device)" if plan.stream < 0 else f"a{plan.stream}",
        packed=", ".join(_packing(plan, scope)),
        after="after()" if plan.after else "",
        result="outputs[0] if len(outputs) == 1 else outputs" if plan.allocate else "result",
    )
    # A copy of the code, since the interpreter adapts it to the variables that it finds.
    return FunctionType(_compiled(source).replace(), dict(scope))


def _axes(grid: Any) -> Any:
    return (grid,) if type(grid) is int else grid if type(grid) in (tuple, list) else ()


def _tests(at: int, guard: "Guard", scope: _Scope) -> Iterator[str]:
    from build_farm.runtime.plans.plan import EITHER, INTEGER, REAL, SAME

    name, value = f"a{at}", scope.name(guard.value)
    if guard.kind == SAME and guard.type not in (int, str, float):
        yield f"{name} is {value}"
        return
    yield f"type({name}) is {scope.name(guard.type)}"
    if guard.kind == SAME:
        yield f"({name} is {value} or {name} == {value})"
        if guard.type is float and not guard.value:
            yield f"{scope.name(math.copysign)}(1, {name}) == {math.copysign(1, guard.value)}"
    elif guard.kind in (INTEGER, REAL):
        less = "<=" if guard.kind == INTEGER else "<"
        yield f"{scope.name(guard.low)} {less} {name} {less} {scope.name(guard.high)}"
    else:
        yield f"({name}.dtype is {value} or {name}.dtype == {value})"
        if guard.layout:
            yield f"({name}.shape, {name}.stride(), {name}.device) == {scope.name(guard.layout)}"
        else:
            yield f'getattr({name}, "is_cuda", True) is True'
        yield f"(p{at} := {name}.data_ptr()) >= {int(guard.low)}"
        if guard.small != EITHER:
            yield f"extent({name}) {'<=' if guard.small else '>'} {SMALL_BYTES}"
        name = f"p{at}"
    if guard.aligned != EITHER:
        yield f"{'not ' if guard.aligned else ''}{name} & {ALIGNMENT - 1}"


def _conditions(plan: "Plan", scope: _Scope) -> Iterator[str]:
    variables, unchanged, checks = plan.conditions
    if variables:
        namespaces, names, values = map(scope.name, zip(*variables, strict=True))
        yield f"all(map({scope.name(operator.is_)}, map(dict.get, {namespaces}, {names}), {values}))"
    yield from (f"{scope.name(live)} == {scope.name(copy)}" for live, copy in unchanged)
    yield from (f"{scope.name(check)}()" for check in checks)
    if plan.current_device:
        yield "current_device() == device"


def _packing(plan: "Plan", scope: _Scope) -> list[str]:
    """Define `pack`, and return its arguments after the grid: the values, between the pieces of the template."""
    from build_farm.runtime.plans.plan import TENSOR

    slots = [(offset, code, f"{'p' if plan.guards[at].kind == TENSOR else 'a'}{at}") for at, code, offset in plan.slots]
    template, layout, arguments = plan.call.template, "<3I", []
    for offset, code, name in [(STREAM_OFFSET, "Q", "stream"), *sorted(slots), (len(template), "", "")]:
        if piece := template[struct.calcsize(layout) : offset]:
            layout += f"{len(piece)}s"
            arguments.append(scope.name(piece))
        layout += code
        arguments += [name] if name else []
    scope["pack"] = struct.Struct(layout).pack_into
    return arguments


@cache
def _compiled(source: str) -> CodeType:
    return next(item for item in compile(source, "<launch plan>", "exec").co_consts if isinstance(item, CodeType))
