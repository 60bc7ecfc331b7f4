"""What a launch returns on the virtual GPU: a kernel that is compiled only if host code asks about its code."""

import functools
import operator
import re
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self

import triton
from triton.compiler.compiler import CompiledKernel

from build_farm.model.arguments import leaves
from build_farm.toolchains.triton import settings
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.identity import Identity
from build_farm.toolchains.triton.kernels import backend_for
from build_farm.trace.tracer import Tracer

# Set while we compile for our own sake, which is not the program's use of the compiler.
INSPECTING = ContextVar("inspecting", default=False)
_VALUE = re.compile(r"%[\w.$-]+")
_OPERATION = re.compile(r'\s*(?:(%[^=]*) = )?"?([\w.]+)')
_COMPUTES_ADDRESS = re.compile(
    r"tt\.(addptr|splat|broadcast|expand_dims|bitcast|reshape|advance|make_tensor_ptr)|arith\.select"
)


class LazyKernel(CompiledKernel):  # type: ignore[misc]
    def __init__(self, source: Source, identity: Identity, tracer: Tracer) -> None:
        self._source, self._identity, self._tracer = source, identity, tracer
        passed = [(path, leaf) for path, leaf in leaves(source.specialization.arguments) if isinstance(leaf, str)]
        self._pointers = [
            (path, functools.partial(self._writes, position, len(passed)))
            for position, (path, leaf) in enumerate(passed)
            if leaf.startswith(("*", "tensordesc"))
        ]

    def __del__(self) -> None:
        """Do nothing: no code was loaded."""

    def _init_handles(self) -> None:
        """Do nothing: reading an attribute compiles the kernel."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("module", "function", "n_regs", "n_spills", "n_max_threads"):
            self._compiled._init_handles()
        return getattr(self._compiled, name)

    def result(self, ignore_errors: bool = False) -> Self:
        """Under `AsyncCompileMode`, a launch returns a future."""
        return self

    def launch_metadata(self, *args: Any) -> None:
        return None

    def run(self, *args: Any) -> None:
        self._relaunch(args[-len(self._source.specialization.arguments) :])

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, stream=None: self._relaunch(args)

    def _relaunch(self, values: Sequence[Any]) -> None:
        """Count a launch by host code that keeps the kernel, and so bypasses the JIT."""
        self._tracer.launches += 1
        self.note_arguments(values)

    def note_arguments(self, values: Sequence[Any]) -> None:
        """Say which tensors a launch may write to."""
        for path, writes in self._pointers:
            self._tracer.passed(functools.reduce(operator.getitem, path, values), writes)

    @functools.cached_property
    def _compiled(self) -> Any:
        target, token = self._tracer.target, INSPECTING.set(True)
        try:
            with settings.applied(self._source.specialization.knobs, target.backend):
                source, options = self._source.for_triton(target)
                return triton.compile(source, backend_for(target).target, options)
        finally:
            INSPECTING.reset(token)
            self._identity.accept_changes()

    def _writes(self, position: int, count: int) -> bool:
        # A descriptor becomes several arguments, so then positions mean nothing.
        return len(self._read_only) != count or not self._read_only[position]

    @functools.cached_property
    def _read_only(self) -> list[bool]:
        """For each argument in the IR, whether it leads to loads alone."""
        try:
            lowering = self._source.front_end(self._tracer.target)
            lowering.simplify()
        except Exception:  # The build reports it.
            return []
        finally:
            self._identity.accept_changes()
        head, *body = lowering.module.str_nodebug().partition("tt.func public")[2].split("\n")
        return [_is_only_loaded(argument, body) for argument in _VALUE.findall(head)]


def _is_only_loaded(pointer: str, lines: Sequence[str]) -> bool:
    derived = {pointer}
    for line in lines:
        if (operation := _OPERATION.match(line)) and not derived.isdisjoint(_VALUE.findall(line, operation.end())):
            if _COMPUTES_ADDRESS.fullmatch(operation[2]):
                derived.update(_VALUE.findall(operation[1]))
            elif operation[2] != "tt.load":
                return False
    return True
