"""A generated launch function for one class of calls: it checks the arguments, and calls the driver.

Loops over the arguments would cost as much as the driver does. The source is made of this module's templates and of
positions, and never of anything that a store holds: every value reaches it as a variable.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES
from build_farm.runtime.classification import CallClassifier
from build_farm.runtime.devices import Context
from build_farm.runtime.launcher import Launcher

_SOURCE = """
def launch(grid, /, *arguments, **named):
    try:
        [{arguments}] = arguments
        {axes}
        stream = named["stream"] if named else context.stream(device)
        if {guards} and (not named or (len(named) == 1 and type(stream) is int)):
            held = idle.pop()
            pack(held[0], 0, {first_axis}, {y}, {z}, block, stream, tail, {slots} 0, 0)
        else:
            held = None
    except Exception:  # Nothing has been launched, and the general path reports the error.
        held = None
    if held is None or held[1](x, {y}, {z}, stream):
        return fallback(grid, *arguments, **named)
    idle.append(held)
"""


class FastPath:
    """Collects, argument by argument, the conditions under which a call takes the same variant as this one."""

    def __init__(self, classifier: CallClassifier) -> None:
        self._classifier = classifier
        self._literals, self._limit = classifier.literals, classifier.integer_limit
        self._guards: list[str] = []
        self._scope: dict[str, Any] = {"literals": self._literals, "integer_limit": self._limit}
        # What is passed for each argument.
        self._values: list[str] = []
        # Integers that are multiples of 16 and fit every variant. One test serves them all.
        self._aligned_integers: list[str] = []

    def add(self, value: Any) -> bool:
        """Add the guards for the next argument. Return False if only the general path can take it."""
        name, kind = f"a{len(self._values)}", type(value)
        alignment_matters = self._classifier.alignment_matters(len(self._values))
        tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        no_literal = " and {0} not in literals" if self._literals else ""
        if isinstance(value, tensor) and value.is_cuda and not hasattr(value, "ptr_range"):
            self._add_tensor(name, value, alignment_matters)
            return True
        if value is None or kind is bool:
            self._guard(name, "{0} is {1}", value)
        elif kind in (int, float) and value in self._literals and repr(value) not in ("0.0", "-0.0"):
            self._guard(name, "type({0}) is {1} and {0} == {2}", kind, value)
        elif kind is float and value not in self._literals and value - value == 0:
            self._guard(name, "type({0}) is float and {0} - {0} == 0" + no_literal)
        elif kind is int and value >= 0:
            self._guard(name, "type({0}) is int" + no_literal)
            self._add_integer(name, value, alignment_matters)
        else:
            return False
        self._values.append(name)
        return True

    def _add_tensor(self, name: str, tensor: Any, alignment_matters: bool) -> None:
        self._guard(name, "type({0}) is {1} and {0}.dtype is {2} and {0}.is_cuda", type(tensor), tensor.dtype)
        if self._classifier.has_sizes:
            is_small = tensor.untyped_storage().nbytes() <= SMALL_BYTES
            self._guard(name, "({0}.untyped_storage().nbytes() <= {1}) is {2}", SMALL_BYTES, is_small)
        if alignment_matters:
            self._align(f"(p{name} := {name}.data_ptr())", tensor.data_ptr())
        self._values.append(f"p{name}" if alignment_matters else f"{name}.data_ptr()")

    def _add_integer(self, name: str, number: int, alignment_matters: bool) -> None:
        if alignment_matters and number < self._limit and not number % ALIGNMENT:
            self._aligned_integers.append(name)
            return
        top = 1 << number.bit_length()
        self._guard(name, "{1} <= {0} < {2}", *((0, self._limit) if number < self._limit else (top // 2, top)))
        if alignment_matters:
            self._align(name, number)

    def _guard(self, name: str, template: str, *values: Any) -> None:
        names = [f"k{len(self._scope) + at}" for at in range(len(values))]
        self._scope.update(zip(names, values, strict=True))
        self._guards.append(template.format(name, *names))

    def _align(self, text: str, number: int) -> None:
        self._guards.append(f"{'' if number % ALIGNMENT else 'not '}{text} & {ALIGNMENT - 1}")

    def launch(
        self, launcher: Launcher, rank: int, context: Context, device: int, fallback: Callable[..., None]
    ) -> Callable[..., None]:
        """Generate the launch function. Other calls go to `fallback`. A grid of rank 0 is a bare integer."""
        axes = "xyz"[: rank or 1]
        guards = [*(f"type({axis}) is int and {axis} > 0" for axis in axes), *self._guards]
        if self._aligned_integers:
            guards.append(
                f"0 <= (bits := {' | '.join(self._aligned_integers)}) < integer_limit and not bits & {ALIGNMENT - 1}"
            )
        if context.driver.device_count() > 1:
            guards.append("context.device() == device")
        source = _SOURCE.format(
            arguments=", ".join(f"a{at}" for at in range(len(self._values))),
            axes=f"[{', '.join(axes)}] = grid if type(grid) is tuple else ()" if rank else "x = grid",
            guards=" and ".join(guards),
            first_axis="x * cluster" if launcher.launch.cluster > 1 else "x",
            y="y" if rank > 1 else 1,
            z="z" if rank > 2 else 1,
            slots="".join(f"{self._values[self._classifier.positions[at]]}, " for at in launcher.parameters),
        )
        scope = self._scope | dict(zip(("pack", "block", "tail", "idle"), launcher.packing(), strict=True))
        scope |= {"fallback": fallback, "context": context, "device": device, "cluster": launcher.launch.cluster}
        # A copy of the code, since the interpreter adapts it to the variables that it finds.
        return FunctionType(_compiled(source).replace(), scope)


@cache
def _compiled(source: str) -> CodeType:
    return next(item for item in compile(source, "<fast path>", "exec").co_consts if isinstance(item, CodeType))
