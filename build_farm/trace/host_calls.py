"""Calling a host function at a range of points, once for each alternative and each path through its data."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from build_farm._patch import private
from build_farm.model.calls import Call
from build_farm.model.shapes import points
from build_farm.model.targets import Target
from build_farm.model.values import Config
from build_farm.trace.branches import BRANCHES, TraceError, raised_at
from build_farm.trace.gpu import native_ops
from build_farm.trace.gpu.operators import reads
from build_farm.trace.operands import Operands
from build_farm.trace.tracer import Tracer


def call_over(
    function: Callable[..., Any],
    call: Call,
    target: Target,
    numbers: range,
    tracer: Tracer,
    resolve: Callable[[str], Any],
) -> Iterator[tuple[int, int, Config, list[TraceError]]]:
    """Yield each point's number, row and variables, and what went wrong at it, after its calls."""
    operands = Operands(target, call.backward, resolve)
    makers = [list(map(operands.maker, options)) for options in (*call.positional, *call.named.values())]
    point: Config = {}

    def reader(values: Any) -> Callable[[], list[Any]]:
        candidates = list(map(operands.maker, values))
        return lambda: [make(point) for make in candidates]

    positional = len(call.positional)
    reads.DATA.clear()
    reads.DATA.update({place: reader(values) for place, values in call.data.items()})

    def attempt(combination: tuple[Any, ...]) -> TraceError | None:
        try:
            values = [make(point) for make in combination]
            result = function(*values[:positional], **dict(zip(call.named, values[positional:], strict=True)))
            if call.backward:
                _backward(result)
        except TraceError as error:
            return error
        except (Exception, SystemExit) as error:
            return BRANCHES.refusal or _raised(error)
        return BRANCHES.refusal

    def every_path(combination: tuple[Any, ...]) -> list[TraceError | None]:
        outcomes = [attempt(combination)]
        while BRANCHES.advance():
            outcomes.append(attempt(combination))
        return outcomes

    # A release stores mappings sorted, and a point's number must mean the same there.
    shapes = [dict(sorted(shape.items())) for shape in call.shapes]
    for number, row, point in points(shapes, numbers.start, numbers.stop):
        errors: list[TraceError] = []
        for combination in itertools.product(*makers):
            before, outcomes = tracer.launches, list[TraceError | None]()
            for path_outcomes in tracer.calling(functools.partial(every_path, combination)):
                outcomes += path_outcomes
            if tracer.launches == before and not any(outcomes):
                remedy = "check that this path reaches a @jit kernel on this target, or narrow `shapes`"
                outcomes.append(TraceError("the call launches no kernel", remedy))
            errors += filter(None, outcomes)
        yield number, row, point, errors


def _backward(result: Any) -> None:
    leaves = private(torch, "utils._pytree.tree_leaves")(result)
    outputs = [item for item in leaves if isinstance(item, torch.Tensor) and item.requires_grad]
    if not outputs:
        remedy = "return the outputs, from a function that autograd follows, or remove `backward`"
        raise TraceError("`backward` is set, and the call returns no tensor that has a gradient", remedy)
    torch.autograd.backward(outputs, [output.new_empty(output.shape) for output in outputs])


def _raised(error: BaseException) -> TraceError:
    message, remedy = str(error).strip().partition("\n")[0], _remedy_for(error)
    failure = TraceError(
        f"{raised_at(error) or 'the call'} raises {type(error).__name__}", remedy, message.removesuffix(f". {remedy}")
    )
    failure.__cause__ = error
    return failure


def _remedy_for(error: BaseException) -> str:
    if remedy := native_ops.remedy_in(error):
        return remedy
    if isinstance(error, ModuleNotFoundError):
        return f"install `{error.name}`, or add its folder to `python_path`. If it is native, list it in `native_ops`"
    if isinstance(error, TypeError) and not raised_at(error):
        return "make `args` and `kwargs` fit the function's parameters"
    if isinstance(error, NotImplementedError) and "Meta" in str(error):
        return "this op has no fake implementation: register one in a `setup` module"
    if isinstance(error, OSError):
        return "a worker has its own HOME and only the variables in `env`: set what the code needs there"
    return "see the traceback in the log, and fix the arguments or leave these shapes out"
