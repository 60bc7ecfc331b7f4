"""A Triton kernel with its decorators taken off, and the compiler options of each back end."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from build_farm.model.arguments import Constant
from build_farm.model.targets import TARGETS, Target
from build_farm.model.values import Config, value_key
from build_farm.model.variants import Kernel, Parameter, Tuner
from build_farm.toolchains.triton.compat import supports
from build_farm.toolchains.triton.constants import encode
from build_farm.toolchains.triton.settings import DEFAULT_FUSION

# Fields of a back end's options that the target decides, or that need Triton's own launcher.
RESERVED_OPTIONS = frozenset({"arch", "backend_name", "warp_size", "ir_override", "instrumentation_mode"})


@dataclasses.dataclass(frozen=True)
class Decorated:
    jit: Any
    heuristics: tuple[str, ...]
    autotuner: Any


def undecorate(wrapper: Any) -> Decorated | None:
    heuristics: list[str] = []
    autotuner = None
    for _ in range(16):  # Libraries add wrappers of their own, which keep the kernel in `fn` as Triton's do.
        if isinstance(wrapper, JITFunction):
            return Decorated(wrapper, tuple(heuristics), autotuner)
        if isinstance(wrapper, Heuristics):
            heuristics += wrapper.values
        elif isinstance(wrapper, Autotuner):
            autotuner = wrapper
        wrapper = getattr(wrapper, "fn", None) or getattr(wrapper, "__wrapped__", None)
    return None


def describe_tuner(tuner: Any) -> Tuner:
    return Tuner(tuple(tuner.keys), tuple(sorted({name for config in tuner.configs for name in config.all_kwargs()})))


def gpu_target(name: str, wave_size: int) -> Any:
    if name.startswith("gfx"):
        return GPUTarget("hip", name, wave_size)
    return GPUTarget("cuda", int(name.removeprefix("sm_")), wave_size)


@cache
def backend_for(target: Target) -> Any:
    return make_backend(gpu_target(target.name, target.wave_size))


@cache
def option_defaults(target: Target) -> Config:
    options = backend_for(target).parse_options({})
    names = sorted({field.name for field in dataclasses.fields(options)} - RESERVED_OPTIONS)
    defaults = {name: encode(getattr(options, name)) for name in names}
    # No setting counts here: one that changes an option's default becomes an option of the variant.
    pristine = {"extern_libs": None, "ptx_options": None, "enable_fp_fusion": DEFAULT_FUSION}
    return defaults | {name: value for name, value in pristine.items() if name in defaults}


def all_options() -> set[str]:
    return {name for target in filter(supports, ("gfx942", "sm_90")) for name in option_defaults(TARGETS[target])}


def changed_options(given: Mapping[str, Any], defaults: Config) -> Config:
    """Those of `given` that this back end knows and that differ from its defaults, as Triton reads them."""
    known = {
        name: bool(value) if type(defaults[name]) is bool else value
        for name, value in sorted(given.items())
        if name in defaults and value is not None
    }
    return {name: value for name, value in known.items() if value_key(value) != value_key(defaults[name])}


def describe(jit: Any, source: str, target: Target) -> Kernel:
    parameters = tuple(
        Parameter(p.name, p.is_constexpr, Constant(encode(p.default)) if p.has_default else None) for p in jit.params
    )
    defaults = option_defaults(target)
    options = defaults | {"debug": bool(jit.debug or defaults["debug"])}
    foreign = tuple(sorted(all_options() - options.keys()))
    return Kernel("triton", jit.__module__, jit.__name__, source, parameters, options, foreign)
