"""Calling a host function at a range of points, once for each alternative and each path through its data."""

import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

from build_farm.model.calls import Call
from build_farm.model.shapes import points
from build_farm.model.targets import Target
from build_farm.model.values import Config
from build_farm.trace.branches import CHOICES, TraceError, is_users, shown_place
from build_farm.trace.dispatch_mode import Tracing, threads_too
from build_farm.trace.operands import Operands


class Listener(Protocol):
    """A toolchain, which counts the launches that it catches."""

    launches: int


def call_over(
    function: Callable[..., Any],
    call: Call,
    target: Target,
    numbers: range,
    listener: Listener,
    resolve: Callable[[str], Any],
) -> Iterator[tuple[int, int, Config, list[TraceError]]]:
    """Yield each point's number, row and variables, and what went wrong at it, after its calls."""
    operands = Operands(target, call.backward, resolve)
    makers = [list(map(operands.maker, options)) for options in (*call.positional, *call.named.values())]
    point: Config = {}

    def reader(values: Any) -> Callable[[], list[Any]]:
        own = list(map(operands.maker, values))
        return lambda: [make(point) for make in own]

    cut = len(call.positional)
    mode = Tracing({place: reader(values) for place, values in call.data.items()})

    def attempt(combination: tuple[Any, ...]) -> TraceError | None:
        try:
            values = [make(point) for make in combination]
            result = function(*values[:cut], **dict(zip(call.named, values[cut:], strict=True)))
            if call.backward:
                _backward(result)
        except TraceError as error:
            return error
        except (Exception, SystemExit) as error:
            return CHOICES.refusal or _raised(error)
        return CHOICES.refusal

    with mode, threads_too():
        for number, row, point in points(call.shapes, numbers.start, numbers.stop):
            errors: list[TraceError] = []
            for combination in itertools.product(*makers):
                before, own = listener.launches, [attempt(combination)]
                while CHOICES.advance():
                    own.append(attempt(combination))
                if listener.launches == before and not any(own):
                    remedy = "check that this path reaches a @jit kernel on this target, or narrow `shapes`"
                    own.append(TraceError("the call launches no kernel", remedy))
                errors += filter(None, own)
            yield number, row, point, errors


def _backward(result: Any) -> None:
    outputs = [item for item in tree_leaves(result) if isinstance(item, torch.Tensor) and item.requires_grad]
    if not outputs:
        remedy = "return the outputs, from a function that autograd follows, or remove `backward`"
        raise TraceError("`backward` is set, and the call returns no tensor that has a gradient", remedy)
    torch.autograd.backward(outputs, [output.new_empty(output.shape) for output in outputs])


def _raised(error: BaseException) -> TraceError:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__) if is_users(f)]
    said = str(error).strip().partition("\n")[0]
    remedy = "fix the arguments, or leave these shapes out"
    if "multiprocessor_count" in said:
        remedy = "give this target's `compute_units` under `define_targets`"
    where = shown_place(*frames[-1]) if frames else "the call"
    return TraceError(f"{where} raises {type(error).__name__}", remedy, said)
