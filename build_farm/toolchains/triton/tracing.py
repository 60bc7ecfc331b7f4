"""Catching the Triton launches of host code."""

import copy
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, MockTensor

from build_farm.model.arguments import Constant, leaves
from build_farm.model.manifest import Entry
from build_farm.model.shapes import Box
from build_farm.model.targets import Target
from build_farm.model.variants import Kernel, Specialization
from build_farm.toolchains.contract import Caught, Trace, Trouble
from build_farm.toolchains.importing import NotImportableError, import_object
from build_farm.toolchains.triton import launches
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import describe
from build_farm.toolchains.triton.signatures import Binder, binder_for
from build_farm.trace.choices import CHOICES

# A worker reports after this long, so that a slow function never looks like a hung one.
_REPORT_SECONDS = 10


@dataclass(eq=False)
class Seen:
    """A variant, with the objects that compile it. Some exist only inside the call that made them."""

    jit: Any
    identity: Identity
    kernel: Kernel
    specialization: Specialization
    constants: dict[tuple[int, ...], Any]
    options: dict[str, Any]
    pre_hook: bool = False

    @cached_property
    def key(self) -> str:
        return self.specialization.key


class _FoundError(BaseException):
    """Not an Exception, so that host code lets it pass."""


@dataclass
class _Known:
    identity: Identity
    kernel: Kernel
    bind: Binder
    by_key: dict[object, Seen]


class Tracer:
    def __init__(self, target: Target) -> None:
        self.launches = 0
        self.addresses: Mapping[type, Callable[[Any], int]] = {}
        self.seen: dict[tuple[str, str], Seen] = {}
        self._target = target
        # The current point's launches. An autotuned one is a group of alternatives.
        self._groups: list[tuple[Seen, ...]] = []
        self._until: tuple[str, str] | None = None
        self._compiled = _Compiled()

    def install(self) -> None:
        JITFunction.run = lambda jit, /, *args, **kwargs: self._launch(jit, args, kwargs)
        Autotuner.run = lambda tuner, /, *args, **kwargs: self._tune(tuner, args, kwargs)
        Autotuner.warmup = lambda tuner, /, *args, **kwargs: [
            self._tune(tuner, list(map(MockTensor.wrap_dtype, args)), kwargs | {"warmup": True})
        ]
        # Host code that reads the winner may launch something else for each.
        Autotuner.best_config = property(lambda tuner: CHOICES.choose(id(tuner), tuner.traced_configs))

    def trace(self, entry: Entry, numbers: range, until: tuple[str, str] | None = None) -> Trace:
        """`until` names a variant at whose launch the host function is stopped, with its globals as they are then."""
        from build_farm.trace.calling import call_over

        assert entry.call is not None
        caught: dict[Seen, Caught] = {}
        groups: set[tuple[Seen, ...]] = set()
        troubles: dict[str, Trouble] = {}
        deadline, stop = time.monotonic() + _REPORT_SECONDS, numbers.start
        self._groups, self._until = [], until
        CHOICES.reset()
        try:
            function = import_object(entry.kernel)
            for number, row, point, errors in call_over(
                function, entry.call, self._target, numbers, self, import_object
            ):
                groups.update(self._groups)
                for seen in {seen for group in self._groups for seen in group}:
                    if seen not in caught:
                        caught[seen] = Caught(
                            seen.kernel, seen.identity.symbols, seen.specialization, number, {}, seen.pre_hook
                        )
                    _box(caught[seen].boxes, row).add(point)
                for cause, error in {str(error).partition("\n")[0]: error for error in errors}.items():
                    example = str(error).partition("\n")[2]
                    _box(troubles.setdefault(cause, Trouble(cause, example, error.remedy, {})).boxes, row).add(point)
                self._groups, stop = [], number + 1
                if time.monotonic() > deadline:
                    break
        except _FoundError:
            pass
        except NotImportableError as error:
            return Trace(numbers.stop, troubles=[Trouble(str(error), "", error.remedy, {})])
        place = {seen: at for at, seen in enumerate(caught)}
        numbered = [tuple(place[seen] for seen in group) for group in groups]
        return Trace(stop, list(caught.values()), numbered, list(troubles.values()))

    def _launch(self, jit: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        known: _Known | None = jit.__dict__.get("_build_farm_known")
        if known is None or not known.identity.holds():
            identity = identify(jit)
            bind = binder_for(jit, sized=self._target.backend == "hip", quick=self.addresses)
            known = jit._build_farm_known = _Known(identity, describe(jit, identity.digest, self._target), bind, {})
        for hook in jit.pre_run_hooks:
            hook(*args, **kwargs)
        values, bound = known.bind(*args, **kwargs)
        key: object = (bound, len(args)) if "extern_libs" not in kwargs else repr((bound, len(args)))
        seen = known.by_key.get(key)
        if seen is None:
            seen = known.by_key[key] = self._see(jit, known, values, kwargs)
        if self._until and self._until == (seen.identity.digest, seen.key):
            self.seen[self._until] = seen
            raise _FoundError
        if callable(grid) and not warmup:
            grid(dict(zip(jit.arg_names, values, strict=False)))
        self.launches += 1
        self._groups.append((seen,))
        return self._compiled

    def _see(self, jit: Any, known: _Known, values: Sequence[Any], keywords: Mapping[str, Any]) -> Seen:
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
        seen = Seen(jit, known.identity, known.kernel, specialization, constants, options)
        earlier = self.seen.setdefault((known.identity.digest, seen.key), seen)
        return earlier if earlier.identity.holds() else seen

    def _tune(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Every config, for every call: Triton would time them once, and then launch only the winner."""
        own = copy.copy(tuner)
        own.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tuner.traced_configs = own.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        first = len(self._groups)
        for config in tuner.traced_configs:
            settings = config.all_kwargs()
            if config.pre_hook:
                config.pre_hook({**own.nargs, **kwargs, **settings})
            tuner.fn.run(*args, **kwargs, **settings)
            self._groups[-1][0].pre_hook |= bool(config.pre_hook)
        self._groups[first:] = [tuple(dict.fromkeys(seen for group in self._groups[first:] for seen in group))]
        return self._compiled


class _Compiled:
    """What a launch returns in a trace."""

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, **kwargs: None

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        CHOICES.refuse(f"reads `{name}` of a compiled kernel, which a trace lacks", "use a recording")


def _box(boxes: dict[int, Box], row: int) -> Box:
    return boxes.get(row) or boxes.setdefault(row, Box())
