"""The launch plan for a served Triton launch: it accepts exactly the calls that would take the same route."""

import enum
from collections.abc import Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton import knobs
from triton.runtime.jit import JITCallable

from build_farm.model.matching import integer_range
from build_farm.runtime.plans import plan
from build_farm.runtime.plans.plan import Conditions, Guard, Plan
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton import settings
from build_farm.toolchains.triton.serve.driver import is_ours
from build_farm.toolchains.triton.serve.routes import Route

_I32 = integer_range("i32")


def plan_for(route: Route, args: Sequence[Any], kwargs: Mapping[str, Any], values: Sequence[Any]) -> Plan | None:
    """`values` has one for each of the kernel's parameters."""
    on_device, served = route.on_device, route.served
    jit, hooks = on_device.jit, [knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook]
    # A hook is None, a function, or a chain that is most often empty.
    if served is None or jit.pre_run_hooks or any(getattr(hook, "calls", hook) for hook in hooks):
        return None
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in jit.signature.parameters.values()):
        return None
    parameters = {parameter.name: parameter for parameter in jit.params}
    given = dict(zip(jit.arg_names, args, strict=False)) | dict(kwargs)
    sized = on_device.target.backend == "hip"
    guards = [_guard(parameters.get(name), value, sized) for name, value in given.items()]
    numbers = {name: at for at, name in enumerate(given)}
    launcher = served.launcher
    passed = [(numbers.get(jit.arg_names[at]), values[at]) for at in launcher.parameters]

    active = triton.runtime.driver.active
    context = SimpleNamespace(device=active.get_current_device, stream=active.get_current_stream)
    watched = [(vars(triton.runtime.driver), "_active"), (vars(SESSION), "policy"), (vars(jit), "pre_run_hooks")]
    watched += [(vars(active), name) for name in ("get_current_device", "get_current_stream")]
    variables = [(namespace, name, namespace.get(name)) for namespace, name in watched]
    unchanged: list[tuple[Any, Any]] = [
        (jit.pre_run_hooks, []),
        *((hook.calls, []) for hook in hooks if hook is not None),
    ]
    checks = []
    variable, overrides = settings.unchanged_from(route.settings)
    for identity in filter(None, (on_device.identity, route.watched)):
        variables += identity.watch.variables()
        checks += [identity.watch.items_hold] if identity.watch.has_items else []
    return launcher.plan(
        args,
        kwargs,
        guards,
        passed,
        SESSION.context if is_ours(active) else context,
        meta=dict.fromkeys(parameters) | {name: values[at] for at, name in enumerate(parameters) if name not in given},
        meta_names=tuple(name if name in parameters else None for name in given),
        conditions=Conditions((variable, *variables), (*unchanged, overrides), tuple(checks)),
        after=route.count,
        result=served,
    )


def _guard(parameter: Any, value: Any, sized: bool) -> Guard | None:
    """`parameter` is None for a compiler option."""
    if parameter is None or parameter.is_constexpr or value is None or type(value) is bool:
        return plan.same(value) if _is_known_by_guard(value) else None
    specializes = not parameter.do_not_specialize
    by_alignment = specializes and not parameter.do_not_specialize_on_alignment
    if type(value) is int:
        within = _I32 if value in _I32 else range(_I32.stop, 2**63) if value > 0 else range(-(2**63), _I32.start)
        return plan.integer(value, within, [1] if specializes else [], by_alignment=by_alignment)
    if type(value) is float:
        return plan.real(value)
    return plan.tensor(value, by_alignment=by_alignment, by_size=sized and specializes)


def _is_known_by_guard(value: Any) -> bool:
    """Whether a constant is the same for as long as the object is. The route watches what a function reads."""
    kind = type(value)
    is_dtype = kind is tl.dtype or (kind.__module__, kind.__name__) == ("torch", "dtype")
    is_plain = value is None or kind in (bool, int, float, str, FunctionType)
    return is_plain or is_dtype or isinstance(value, JITCallable | type | enum.Enum)
