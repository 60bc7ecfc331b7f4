"""Intercepts the FlyDSL launches of host code."""

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from flydsl.compiler.jit_argument import DLTensorJitArg, TorchTensorJitArg
from flydsl.compiler.protocol import cache_signature
from flydsl.utils import env

from build_farm._patch import UnsupportedVersionError, patch, private
from build_farm.model.arguments import BadTypeError
from build_farm.model.values import value_key
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Job
from build_farm.toolchains.flydsl import compat, programs, settings
from build_farm.toolchains.flydsl.captures import state_of
from build_farm.toolchains.flydsl.launches import BadSettingError, LaunchRequest, request_from, request_of
from build_farm.trace.branches import BRANCHES, TraceError, raised_at
from build_farm.trace.gpu.operators.known_values import is_virtual, overwrite
from build_farm.trace.gpu.operators.tensors import on_gpu
from build_farm.trace.tracer import FoundError, Launched, Tracer


@dataclass(eq=False)
class TracedLaunch(Launched):
    program: programs.Program | Failed

    @property
    def can_fall_back(self) -> bool:
        """False if the front end rejects it: a served program would fail there too, before it asks for a variant."""
        return not isinstance(self.program, Failed)


def run_front_end(request: LaunchRequest, variables: settings.Variables, knobs: settings.Settings) -> TracedLaunch:
    """Run the front end under these settings. A call that it rejects becomes a failed variant."""
    knobs = settings.buildable(knobs)
    try:
        with variables.applied(knobs):
            program = programs.front_end(request)
    except (TraceError, MemoryError, UnsupportedVersionError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:400]
        message = f"{cause}\nat {place}" if (place := raised_at(error)) else cause
        failure = Failed("source", message, cause, skippable=True, cacheable=not isinstance(error, OSError))
        return TracedLaunch(request.kernel, request.specialization("", knobs), failure)
    return TracedLaunch(request.kernel, request.specialization(program.digest, knobs), program)


class Interceptor:
    def __init__(self, tracer: Tracer) -> None:
        self.seen: dict[tuple[str, str], TracedLaunch] = {}
        self._tracer = tracer
        self.variables = settings.Variables(tracer.target.name)
        tracer.compiler_settings.append(self.variables)
        self._by_state: dict[Hashable, TracedLaunch] = {}
        programs.install(lambda program: BRANCHES.refuse("calls FlyDSL's compiler itself", "call a @flyc.jit function"))
        compat.wrap_calls(self._call)
        patch(compat.jit_function, "_compile_impl", self._compile)
        tuner = compat.autotune.Autotuner
        patch(tuner, "__call__", lambda it, /, *args, **kwargs: self._tune(it, args, kwargs))
        # FlyDSL 0.3 lacks this method.
        tuner.resolve_config = lambda it, /, *args, **kwargs: BRANCHES.choose(id(it), _configs(it, args, kwargs))
        init = private(DLTensorJitArg, "__init__")
        patch(DLTensorJitArg, "__init__", lambda it, tensor, *args, **kw: init(it, _exportable(tensor), *args, **kw))

    def launch_for(self, job: Job) -> TracedLaunch | None:
        """Run the front end on a job's variant. None if its source no longer gives that variant."""
        key = (job.source, job.specialization.key)
        if key not in self.seen and job.replay:
            self._tracer.replay(*job.replay, key)
        elif key not in self.seen:
            with contextlib.suppress(BadSettingError), self.variables.applied(job.specialization.knobs):
                self._run(request_from(job.kernel, job.specialization), job.specialization.knobs)
        return self.seen.get(key)

    def _call(self, jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Callable[[], Any]) -> None:
        if self._tracer.target.backend != "hip":
            BRANCHES.refuse(
                "launches a FlyDSL kernel, and FlyDSL builds only for AMD", "give the entry other `targets`"
            )
        request = request_of(jit, args, kwargs)
        if jit is getattr(self._tracer.function, "fn", self._tracer.function):
            try:
                request.convert_manifest_arguments()
            except BadTypeError as error:
                raise TraceError(str(error), error.remedy) from None
        state = self._state(request)
        if state not in self._by_state:
            if why := settings.unsupported(knobs := self.variables.current()):
                BRANCHES.refuse(f"launches {request.kernel.name}, which cannot be built: {why}", "do not set it")
            launch = self._run(request, knobs)
            others = [self._run(other, knobs) for other in self._fallbacks(request) if launch.can_fall_back]
            launch.fallbacks = tuple(other.specialization for other in others if other.kernel == launch.kernel)
            self._by_state[state] = launch
        self._note(self._by_state[state], [*args, *kwargs.values()])

    def _note(self, launch: TracedLaunch, arguments: Sequence[Any]) -> None:
        overwrite(getattr(value, "torch_tensor", value) for value in arguments)
        if self._tracer.until in self.seen:
            raise FoundError
        self._tracer.note(launch)

    def _run(self, request: LaunchRequest, knobs: settings.Settings) -> TracedLaunch:
        launch = run_front_end(request, self.variables, knobs)
        return self.seen.setdefault(launch.key, launch)

    def _state(self, request: LaunchRequest) -> Hashable:
        """Return a key that is equal for two calls only if the front end would do the same in both."""
        constants, signatures = [], []
        for name, (constant, value) in zip(request.call.arguments, request.resolved(), strict=True):
            if isinstance(value, TorchTensorJitArg) and not on_gpu(value.torch_tensor):
                BRANCHES.refuse(f"passes `{name}`, a tensor that is not on the GPU", 'make it with device="cuda"')
            if constant:
                constants.append(value)
            else:
                signatures.append(cache_signature(value))
        read = state_of([request.jit, request.owner, request.hints, constants, request.factory_call.arguments])
        return read, tuple(signatures), tuple(os.environ.items()), value_key(self._tracer.fallbacks)

    def _fallbacks(self, request: LaunchRequest) -> list[LaunchRequest]:
        known = {*request.kernel.options, *(p.name for p in request.kernel.parameters if p.constexpr)}
        rows = [row for row in self._tracer.fallbacks if known.issuperset(row.settings)]
        try:
            return [request.overlaid({name: setting.value for name, setting in row.settings.items()}) for row in rows]
        except BadSettingError as error:
            BRANCHES.refuse(f"launches {request.kernel.name}, whose fallback is invalid: {error}", error.remedy)

    def _compile(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Replace `flyc.compile`. Each call of the result is a launch of the same variant."""
        before = self._tracer.launches
        function(*args, **kwargs)
        if self._tracer.launches == before:
            raise TypeError(f"flyc.compile takes a @flyc.jit function, not a {type(function).__name__}")
        launch = self._tracer.last
        assert isinstance(launch, TracedLaunch)
        return None if env.compile.compile_only else _Compiled(lambda arguments: self._note(launch, arguments))

    def _tune(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._tracer.alternatives():
            for config in _configs(tuner, args, kwargs):
                private(tuner, "_run_with_hints")(config.compiler_opts(), args, kwargs | config.all_kwargs())


def _configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the configs that FlyDSL's autotuner may launch. With a `default`, it searches only when told to."""
    default = [tuner.default(*args, **kwargs)] if tuner.default else []
    if default and not any(private(compat.autotune, name)() for name in ("_tuning_enabled", "_artifacts_enabled")):
        return default
    configs = tuner.configs(*args, **kwargs) if callable(tuner.configs) else tuner.configs
    return [*default, *private(tuner, "_prune")(configs, args, kwargs)]


def _exportable(tensor: Any) -> Any:
    """Turn a meta tensor, which DLPack rejects, into a host tensor at a made-up address. Only its layout is read."""
    if not isinstance(tensor, torch.Tensor) or not is_virtual(tensor):
        return tensor
    size = tensor.untyped_storage().nbytes()
    storage = private(torch, "_C._construct_storage_from_data_pointer")(2**46, torch.device("cpu"), size)
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, tensor.shape, tensor.stride())


class _Compiled:
    def __init__(self, launch: Callable[[Sequence[Any]], None]) -> None:
        self._launch = launch

    def __call__(self, *args: Any) -> None:
        self._launch(args)

    def max_blocks_per_cu(self) -> int:
        BRANCHES.refuse("reads `max_blocks_per_cu` of a compiled kernel, which a trace lacks", "record on a real GPU")
