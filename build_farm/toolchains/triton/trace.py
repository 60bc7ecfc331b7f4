"""Intercepts the Triton launches of host code."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor

from build_farm._patch import patch
from build_farm.model.matching import match
from build_farm.model.values import value_key
from build_farm.model.variants import Kernel, Specialization
from build_farm.toolchains.triton import launches, settings
from build_farm.toolchains.triton.dynamic import DynamicConstexprs
from build_farm.toolchains.triton.dynamic.arithmetic import NotDynamicError
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import describe, describe_tuner
from build_farm.toolchains.triton.signatures import Binder, binder_for
from build_farm.toolchains.triton.virtual.lazy_kernel import LazyKernel
from build_farm.trace.branches import BRANCHES
from build_farm.trace.tracer import FoundError, Launched, Tracer


@dataclass(eq=False)
class TracedLaunch(Launched):
    """With the objects that compile it. Some exist only inside the call that made them."""

    source: Source
    identity: Identity
    # Of the objects among its constants.
    constants_identity: Identity | None
    compiled: LazyKernel

    def is_served_by(self, source: str, variant: Specialization) -> bool:
        ours = self.source.specialization
        if self.kernel.source != source or ours.knobs != variant.knobs:
            return False
        is_match = isinstance(match(variant.arguments, ours.arguments), int)
        return is_match and value_key(ours.options) == value_key(variant.options)

    def holds(self) -> bool:
        """False once something that the kernel reads has changed."""
        return self.identity.holds() and (self.constants_identity is None or self.constants_identity.holds())


@dataclass
class KernelState:
    identity: Identity
    kernel: Kernel
    bind: Binder
    by_key: dict[object, TracedLaunch]


class Interceptor:
    def __init__(self, tracer: Tracer) -> None:
        self.seen: dict[tuple[str, str], TracedLaunch] = {}
        # The variant that a replay looks for.
        self.wanted: Specialization | None = None
        self._dynamic = functools.cache(lambda names: DynamicConstexprs(names, tracer.target))
        self._tracer = tracer
        self._target = tracer.target
        tracer.compiler_settings.append(settings)
        patch(JITFunction, "run", lambda jit, /, *args, **kwargs: self._launch(jit, args, kwargs))
        patch(Autotuner, "run", lambda tuner, /, *args, **kwargs: self._tune(tuner, args, kwargs)[0])
        Autotuner.warmup = lambda tuner, /, *args, **kwargs: self._tune(
            tuner, list(map(MockTensor.wrap_dtype, args)), kwargs | {"warmup": True}
        )
        patch(Autotuner, "_bench", lambda tuner, /, *args, config, **kwargs: self._bench(tuner, config, args, kwargs))
        # No timing is real here, so none may reach the cache that `cache_results` keeps.
        patch(Autotuner, "check_disk_cache", lambda tuner, key, configs, benchmark: bool(benchmark()))
        Autotuner.__init_subclass__ = classmethod(lambda cls, **options: self._watch_subclass(cls))
        # Host code that reads the winner may launch something else for each.
        Autotuner.best_config = property(
            lambda tuner: BRANCHES.choose(id(tuner), tuner.traced_configs),
            lambda tuner, config: setattr(tuner, "traced_configs", [config]),  # A library's tuner sets its own.
        )

    def launch_for(self, source: str, variant: Specialization) -> TracedLaunch | None:
        """A launch that this variant serves, if one was seen and still holds. Its objects can compile the variant."""
        exact = self.seen.get((source, variant.key))
        launches = itertools.chain([exact] if exact else [], reversed(self.seen.values()))
        return next((launch for launch in launches if launch.is_served_by(source, variant) and launch.holds()), None)

    def _launch(self, jit: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        known: KernelState | None = jit.__dict__.get("_build_farm_known")
        if known is None or not known.identity.holds():
            identity = identify(jit)
            bind = binder_for(jit, sized=self._target.backend == "hip", quick=self._tracer.addresses)
            known = jit._build_farm_known = KernelState(
                identity, describe(jit, identity.digest, self._target), bind, {}
            )
        for hook in jit.pre_run_hooks:
            hook(*args, **kwargs)
        (values, bound), now = known.bind(*args, **kwargs), settings.current()
        key = (repr(bound) if "extern_libs" in kwargs else bound, len(args), now)
        seen = known.by_key.get(key)
        if seen is None or (seen.constants_identity and not seen.constants_identity.holds()):
            seen = known.by_key[key] = self._see(jit, known, values, kwargs)
        if self._tracer.until and self.wanted and seen.is_served_by(self._tracer.until[0], self.wanted):
            self.seen[seen.key] = seen
            raise FoundError
        if callable(grid) and not warmup:
            grid(dict(zip(jit.arg_names, values, strict=False)))
        if not warmup:
            seen.compiled.note_arguments(values)
        self._tracer.note(seen)
        return seen.compiled

    def _see(self, jit: Any, known: KernelState, values: Sequence[Any], keywords: Mapping[str, Any]) -> TracedLaunch:
        specialization = launches.specialize(
            jit, known.kernel, self._target, values, keywords, settings.current(rescan=True)
        )
        if not BRANCHES.is_program and (why := launches.unlaunchable(specialization)):
            BRANCHES.refuse(f"launches {jit.__name__}, which cannot be served: {why}", "allow its module at run time")
        for name, value in zip(jit.arg_names, values, strict=False):
            if getattr(value, "is_cpu", False) and not value.is_pinned():
                BRANCHES.refuse(f"passes `{name}`, a tensor that is not on the GPU", 'make it with device="cuda"')
        source = Source.launched(jit, known.kernel, specialization, values, keywords)
        if self._tracer.dynamic:
            try:
                specialization = self._dynamic(self._tracer.dynamic).applied_to(source)
            except NotDynamicError as error:
                BRANCHES.refuse(f"launches a kernel that `dynamic` does not suit. {error}", "remove it from `dynamic`")
            known.identity.accept_changes()
        identity, of_constants = known.identity, launches.identity_of_constants(list(source.constants.values()))
        gaps = identity.gaps + (of_constants.gaps if of_constants else ())
        compiled = LazyKernel(source, identity, self._tracer)
        seen = TracedLaunch(
            known.kernel, specialization, source, identity, of_constants, compiled, symbols=identity.symbols, gaps=gaps
        )
        earlier = self.seen.setdefault(seen.key, seen)
        return earlier if earlier.holds() else seen

    def _tune(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Launch every config, for every call: Triton would time them once, and then launch only the winner."""
        tuner.traced_configs = configs = self._configs(tuner, args, kwargs)
        tuner._build_farm_tunings = getattr(tuner, "_build_farm_tunings", 0) + 1
        with self._tracer.alternatives():
            return [self._launch_config(tuner, config, args, kwargs) for config in configs]

    def _launch_config(self, tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tuned = config.all_kwargs()
        if config.pre_hook:
            config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **tuned})
        kernel = tuner.fn.run(*args, **kwargs, **tuned)
        if last := self._tracer.last:
            last.pre_hook |= bool(config.pre_hook)
            if not last.tuner and len(tuner.configs) > 1:
                last.tuner = describe_tuner(tuner)
        return kernel

    def _bench(self, tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[float]:
        """Launch the config once, for a library's own tuner. Every config ties."""
        self._launch_config(tuner, config, args, kwargs)
        return [1.0, 1.0, 1.0]

    def _watch_subclass(self, cls: Any) -> None:
        if run := vars(cls).get("run"):
            cls.run = functools.wraps(run)(lambda tuner, /, *args, **kwargs: self._tune_own(run, tuner, args, kwargs))

    def _tune_own(self, run: Callable[..., Any], tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a library's own tuner. If it bypasses Triton's, launch every config too: a GPU may pick any."""
        before = getattr(tuner, "_build_farm_tunings", 0)
        with self._tracer.alternatives():
            kernel = run(tuner, *args, **kwargs)
            if getattr(tuner, "_build_farm_tunings", 0) == before:
                self._tune(tuner, args, kwargs)
        return kernel

    def _configs(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        private_copy = copy.copy(tuner)
        private_copy.nargs = dict(zip(tuner.arg_names, args, strict=False))
        return list(private_copy.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
