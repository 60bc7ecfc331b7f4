"""Every toolchain, set up for one target. Triton is always there; another costs nothing until an entry uses it."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from build_farm.model.encoding import digest_of, fingerprint
from build_farm.model.errors import NotImportableError, Problem
from build_farm.model.manifest import CallEntry, Entry, PrebuiltEntry
from build_farm.model.targets import Target
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Binding, Compiled, Compiler, Job, Keep, Unchanged
from build_farm.toolchains.common.import_hooks import when_imported
from build_farm.toolchains.common.imports import import_module, import_object
from build_farm.toolchains.prebuilt.compile import PrebuiltCompiler
from build_farm.toolchains.triton.compile import TritonCompiler, compiler_variables
from build_farm.toolchains.triton.kernels import undecorate
from build_farm.trace.results import Trace
from build_farm.trace.tracer import Tracer

if TYPE_CHECKING:
    from build_farm.toolchains.flydsl.compile import FlyDslCompiler


class Compilers:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._tracer = Tracer(target)
        self._triton = TritonCompiler(self._tracer)
        self._prebuilt = PrebuiltCompiler(target)
        self._variables = compiler_variables()
        # The content of each set-up module.
        self._set_up: dict[str, str] = {}
        self._flydsl: FlyDslCompiler | None = None
        when_imported("torch", self._pose_to_torch)
        when_imported("flydsl", self._pose_to_flydsl)

    def _pose_to_torch(self) -> None:
        from build_farm.trace import virtual_gpu

        virtual_gpu.emulate(self.target)
        self._triton.interceptor.addresses = virtual_gpu.TRUE_ADDRESSES

    def _pose_to_flydsl(self) -> None:
        from build_farm.toolchains.flydsl import rocm

        rocm.emulate(self.target)
        when_imported("flydsl.compiler", self._catch_flydsl)

    def _catch_flydsl(self) -> None:
        from build_farm.toolchains.flydsl.compile import FlyDslCompiler

        self._flydsl = FlyDslCompiler(self._tracer)

    def load(self, entry: Entry) -> Problem | None:
        """Import the entry's code. All are loaded before any is bound: one import may change another's constants."""
        for setting in entry.setup:
            try:
                file = getattr(import_module(setting.value), "__file__", None)
            except NotImportableError as error:
                return Problem(setting.at, str(error), error.remedy)
            self._set_up[setting.value] = digest_of(Path(file).read_bytes() if file else b"")
        try:
            if isinstance(entry, CallEntry):
                _import_function(entry.kernel)
            else:
                self._owner(entry)
        except NotImportableError as error:
            return Problem(entry.kernel_at, str(error), error.remedy)
        return None

    def bind(self, entry: Entry) -> Sequence[Binding]:
        bindings = self._owner(entry).bind(entry)
        return [replace(binding, symbols=(*binding.symbols, *self._settings())) for binding in bindings]

    def trace(self, entry: CallEntry, points: range) -> Trace:
        """Call the entry's host function at the first of these points, and at more until some seconds have passed."""
        trace = self._tracer.trace(entry, points)
        for caught in trace.caught:
            caught.symbols += self._settings()
        return trace

    def compile(self, job: Job, keep: Keep) -> Compiled | Unchanged | Failed:
        if job.toolchain == "flydsl":
            return self._with_flydsl().compile(job, keep)
        return (self._prebuilt if job.toolchain == "prebuilt" else self._triton).compile(job, keep)

    def _settings(self) -> tuple[str, ...]:
        """How the user's code may have changed the compilers' settings. It keys the build cache."""
        now = compiler_variables()
        return *self._set_up.values(), *([fingerprint(now)] if now != self._variables else [])

    def _with_flydsl(self) -> "FlyDslCompiler":
        importlib.import_module("flydsl.compiler")
        assert self._flydsl is not None
        return self._flydsl

    def _owner(self, entry: Entry) -> Compiler:
        if isinstance(entry, PrebuiltEntry):
            return self._prebuilt
        import_module(entry.kernel.rpartition(":")[0])
        if self._flydsl and self._flydsl.owns(entry.kernel):
            return self._flydsl
        try:
            self._triton.load(entry.kernel)
        except NotImportableError:
            # A factory may import FlyDSL only when it is called.
            inner = "." in entry.kernel.rpartition(":")[2]
            if not (inner and importlib.util.find_spec("flydsl") and self._with_flydsl().owns(entry.kernel)):
                raise
            return self._with_flydsl()
        return self._triton


def _import_function(name: str) -> None:
    try:
        importlib.import_module("build_farm.trace.host_calls")
    except ModuleNotFoundError as error:
        raise NotImportableError(f"a `call` entry needs torch: {error}", "install build-farm[torch]") from None
    found = import_object(name)
    kernels = sys.modules.get("flydsl.compiler.kernel_function")
    is_kernel = undecorate(found) or (kernels and isinstance(found, kernels.KernelFunction))
    if is_kernel or not callable(found):
        what = "a kernel" if is_kernel else f"a {type(found).__name__}"
        raise NotImportableError(f"`{name}` is {what}, not a host function", "name the function that launches it")
