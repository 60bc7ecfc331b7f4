"""Triton in a program on the virtual GPU: each launch is traced, and put to the same lookup as a served one."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from build_farm.serving.virtual_program import Event, ProgramTracer
from build_farm.toolchains.triton import compat, launches, standalone
from build_farm.toolchains.triton.serve import guards, launch
from build_farm.toolchains.triton.serve.routes import Route
from build_farm.toolchains.triton.serve.selector import ConfigSelector
from build_farm.toolchains.triton.serve.warmup import DeferredKernel, is_deferred
from build_farm.toolchains.triton.trace import Interceptor, KernelState, TracedLaunch
from build_farm.toolchains.triton.virtual import virtual_driver
from build_farm.toolchains.triton.virtual.lazy_kernel import INSPECTING


def install(tracer: ProgramTracer) -> None:
    def note_compile(request: guards.Request, carry_out: Callable[[], Any]) -> Any:
        if not INSPECTING.get():
            call = request.resolved(lambda path, text: tracer.report(Event(source=(path, text))))
            tracer.report(Event(call.line))
            tracer.add_miss(call.line, call.miss if tracer.machine.checks and not call.best else None)
        return carry_out()

    compat.check_support(tracer.target.name)
    virtual_driver.emulate(tracer.gpu)
    guards.intercept_compiles(note_compile)
    _ProgramInterceptor(tracer)


class _ProgramInterceptor(Interceptor):
    _tracer: ProgramTracer

    def __init__(self, tracer: ProgramTracer) -> None:
        super().__init__(tracer)
        # By identity.
        self._places: dict[str, str | None] = {}

    def _launch(self, jit: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs["warmup"] is launch.Probe.WHICH_ROUTE:
            return launch.run(jit, *args, **kwargs)
        proceed = partial(super()._launch, jit, args, dict(kwargs))
        if kwargs["warmup"] and self._tracer.machine.checks:
            route = launch.run(jit, *args, **kwargs | {"warmup": launch.Probe.WHICH_ROUTE})
            if not route.best and is_deferred(route.miss):
                return DeferredKernel(proceed)
        return proceed()

    def _see(self, jit: Any, known: KernelState, values: Sequence[Any], keywords: Mapping[str, Any]) -> TracedLaunch:
        seen, tracer = super()._see(jit, known, values, keywords), self._tracer
        if seen in tracer.verdicts:
            return seen
        if tracer.machine.checks:
            route = Route(launch.kernel_on_device(jit, 0), values, keywords)
            tracer.verdicts[seen] = route.line, None if route.best else route.miss
        else:
            what = (known.kernel, self._target.name, seen.specialization, keywords)
            tracer.verdicts[seen] = launches.variant_line(self._place(jit, known.identity.digest), *what), None
        return seen

    def _place(self, jit: Any, identity: str) -> str | None:
        if identity not in self._places:
            self._places[identity] = standalone.recorded_place(jit, identity, self._keep)
        return self._places[identity]

    def _keep(self, path: str, text: str) -> None:
        self._tracer.report(Event(source=(path, text)))

    def _watch_subclass(self, cls: Any) -> None:
        """When it is served, a library's own tuner passes over the configs that are not built."""
        if not self._tracer.machine.checks:
            super()._watch_subclass(cls)

    def _configs(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """A served autotuner chooses among the configs that are built, and misses only if none is."""
        if not self._tracer.machine.checks:
            return super()._configs(tuner, args, kwargs)
        selector = ConfigSelector(tuner, args, kwargs)
        candidates = selector.candidates()
        if not kwargs.get("warmup"):
            self._note_timing(selector, candidates)
        return candidates

    def _bench(self, tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[float]:
        if self._tracer.machine.checks:
            if not (selector := ConfigSelector(tuner, args, kwargs)).is_built(config):
                return [math.inf] * 3
            self._note_timing(selector, selector.candidates())
        return super()._bench(tuner, config, args, kwargs)

    def _note_timing(self, selector: ConfigSelector, candidates: Sequence[Any]) -> None:
        if miss := selector.forbidden_timing(candidates):
            self._tracer.add_miss(launches.unservable_line(miss.kernel, self._target.name, ""), miss)
