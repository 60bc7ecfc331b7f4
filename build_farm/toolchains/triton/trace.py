"""Intercepts the Triton launches of host code."""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor

from build_farm._patch import patch
from build_farm.model.arguments import Constant, leaves
from build_farm.model.variants import Kernel
from build_farm.toolchains.triton import launches
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import describe
from build_farm.toolchains.triton.signatures import Binder, binder_for
from build_farm.trace.branches import CHOICES
from build_farm.trace.tracer import FoundError, Launched, Tracer


@dataclass(eq=False)
class TracedLaunch(Launched):
    """With the objects that compile it. Some exist only inside the call that made them."""

    jit: Any
    identity: Identity
    constants: dict[tuple[int, ...], Any]
    options: dict[str, Any]


@dataclass
class _KernelState:
    identity: Identity
    kernel: Kernel
    bind: Binder
    by_key: dict[object, TracedLaunch]


class Interceptor:
    def __init__(self, tracer: Tracer) -> None:
        self.seen: dict[tuple[str, str], TracedLaunch] = {}
        self._tracer = tracer
        self._target = tracer.target
        self._compiled = _CompiledStandIn()
        patch(JITFunction, "run", lambda jit, /, *args, **kwargs: self._launch(jit, args, kwargs))
        patch(Autotuner, "run", lambda tuner, /, *args, **kwargs: self._tune(tuner, args, kwargs))
        Autotuner.warmup = lambda tuner, /, *args, **kwargs: [
            self._tune(tuner, list(map(MockTensor.wrap_dtype, args)), kwargs | {"warmup": True})
        ]
        # Host code that reads the winner may launch something else for each.
        Autotuner.best_config = property(lambda tuner: CHOICES.choose(id(tuner), tuner.traced_configs))

    def _launch(self, jit: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        known: _KernelState | None = jit.__dict__.get("_build_farm_known")
        if known is None or not known.identity.holds():
            identity = identify(jit)
            bind = binder_for(jit, sized=self._target.backend == "hip", quick=self._tracer.addresses)
            known = jit._build_farm_known = _KernelState(
                identity, describe(jit, identity.digest, self._target), bind, {}
            )
        for hook in jit.pre_run_hooks:
            hook(*args, **kwargs)
        values, bound = known.bind(*args, **kwargs)
        key: object = (bound, len(args)) if "extern_libs" not in kwargs else repr((bound, len(args)))
        seen = known.by_key.get(key)
        if seen is None:
            seen = known.by_key[key] = self._see(jit, known, values, kwargs)
        if self._tracer.until and self._tracer.until == seen.key:
            self.seen[seen.key] = seen
            raise FoundError
        if callable(grid) and not warmup:
            grid(dict(zip(jit.arg_names, values, strict=False)))
        self._tracer.note(seen)
        return self._compiled

    def _see(self, jit: Any, known: _KernelState, values: Sequence[Any], keywords: Mapping[str, Any]) -> TracedLaunch:
        specialization = launches.specialize(jit, known.kernel, self._target, values, keywords)
        if why := launches.unlaunchable(specialization):
            CHOICES.refuse(f"launches {jit.__name__}, which cannot be served: {why}", "allow its module at run time")
        for name, value in zip(jit.arg_names, values, strict=False):
            if not getattr(value, "is_cuda", True) and not getattr(value, "is_meta", False):
                CHOICES.refuse(f"passes `{name}`, a tensor that is not on the GPU", 'make it with device="cuda"')
        constants = {
            path: reduce(operator.getitem, path, values)
            for path, leaf in leaves(specialization.arguments)
            if isinstance(leaf, Constant)
        }
        options = {name: keywords[name] for name in specialization.options}
        seen = TracedLaunch(
            known.kernel, specialization, jit, known.identity, constants, options, symbols=known.identity.symbols
        )
        earlier = self.seen.setdefault(seen.key, seen)
        return earlier if earlier.identity.holds() else seen

    def _tune(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Every config, for every call: Triton would time them once, and then launch only the winner."""
        private_copy = copy.copy(tuner)
        private_copy.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tuner.traced_configs = private_copy.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        first = len(self._tracer.groups)
        for config in tuner.traced_configs:
            settings = config.all_kwargs()
            if config.pre_hook:
                config.pre_hook({**private_copy.nargs, **kwargs, **settings})
            tuner.fn.run(*args, **kwargs, **settings)
            self._tracer.groups[-1][0].pre_hook |= bool(config.pre_hook)
        self._tracer.join(first)
        return self._compiled


class _CompiledStandIn:
    """What a launch returns in a trace."""

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, **kwargs: None

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        CHOICES.refuse(f"reads `{name}` of a compiled kernel, which a trace lacks", "use a recording")
