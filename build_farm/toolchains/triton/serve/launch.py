"""The replacement for `JITFunction.run`: every `kernel[grid](...)` comes through here."""

import enum
from concurrent.futures import Future
from functools import partial, wraps
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from build_farm._patch import patch
from build_farm.runtime.plans import Plans, is_due
from build_farm.serving.misses import decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton.serve import guards
from build_farm.toolchains.triton.serve.routes import KernelOnDevice, Route
from build_farm.toolchains.triton.serve.timing import TIMING
from build_farm.toolchains.triton.serve.warmup import DeferredKernel, is_deferred
from build_farm.toolchains.triton.settings import current as current_settings

_DRIVER = triton.runtime.driver
_BY_DEVICE = "_build_farm_by_device"
_jit_run, _create_binder = JITFunction.run, JITFunction.create_binder
# The errors for which a tuner passes over a config.
_SKIPPED = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


class Probe(enum.IntEnum):
    """A request from our autotuner. It is passed as `warmup`, which every decorator forwards unchanged."""

    # Launch if that needs no compile, or else raise NotBuiltError.
    IF_BUILT = 0
    # Launch nothing, and return the Route.
    WHICH_ROUTE = 2


_WHICH_ROUTE = Probe.WHICH_ROUTE


class NotBuiltError(Exception):
    def __init__(self, route: Route) -> None:
        self.route = route


def kernel_on_device(jit: Any, device: int) -> KernelOnDevice:
    by_device: dict[int, KernelOnDevice] = jit.__dict__.get(_BY_DEVICE) or jit.__dict__.setdefault(_BY_DEVICE, {})
    on_device = by_device.get(device)
    if on_device is None or on_device.policy is not SESSION.policy or not on_device.identity.holds():
        on_device = by_device[device] = KernelOnDevice(jit, device)
    return on_device


def install() -> None:
    JITFunction._build_farm_plans = None
    patch(JITFunction, "run", run)
    patch(JITFunction, "create_binder", create_binder)


@wraps(_create_binder)  # The identity reads which attributes it sets.
def create_binder(self: Any) -> Any:
    """Make a device's item of `device_caches`, in which programs look for the kernels that they have launched."""
    kernels, *rest = _create_binder(self)
    if on_device := self.__dict__.get(_BY_DEVICE, {}).get(_DRIVER.active.get_current_device()):
        kernels |= on_device.served_kernels()
    return kernels, *rest


def run(self: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> Any:
    if not warmup and (plans := self._build_farm_plans) and (served := plans.executor(grid, *args, **kwargs)):
        return served
    active = _DRIVER.active
    device = active.get_current_device()
    on_device = kernel_on_device(self, device)
    values, key = on_device.binder(*args, **kwargs)
    key = (key, len(args), current_settings())
    try:
        route = on_device.routes[key]
        if route.watched:
            route = on_device.route(key, values, kwargs)
    except KeyError:
        route = on_device.route(key, values, kwargs)
    except TypeError:  # An option such as `extern_libs` cannot be hashed.
        route = on_device.route(repr(key), values, kwargs)
    if warmup is _WHICH_ROUTE:
        return route

    served = route.served
    if served is None:
        if warmup is Probe.IF_BUILT and not route.compiled:
            raise NotBuiltError(route)
        miss = partial(_miss, route, args, kwargs | {"grid": grid, "warmup": bool(warmup)})
        if warmup and not route.compiled and is_deferred(route.miss):
            return DeferredKernel(miss, fits=not route.miss.exceeds_limits)
        return miss()
    route.count()
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    if not warmup:
        grid = grid(dict(zip(self.arg_names, values, strict=False))) if callable(grid) else grid
        served.launch(grid, active.get_current_stream(device), values)
        if is_due(route.launches):
            from build_farm.toolchains.triton.serve.plans import plan_for

            vars(self).setdefault("_build_farm_plans", Plans()).add(plan_for(route, args, kwargs, values))
    return served


def _miss(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    decide_miss(route.miss)
    token = guards.LAUNCHING.set(True)
    try:
        kernel = _jit_run(route.on_device.jit, *args, **kwargs)
    except _SKIPPED:
        _record_failure(route)
        raise
    finally:
        guards.LAUNCHING.reset(token)
    if route.compiled:
        return kernel
    if not kwargs["warmup"]:
        _report(route)
    elif isinstance(future := getattr(kernel, "future", None), Future):  # Under `AsyncCompileMode`.
        future.add_done_callback(partial(_report_future, route))
    else:
        _report_warmup(route, kernel)
    return kernel


def _report(route: Route) -> None:
    route.compiled = True
    route.miss.report_compiled()


def _report_future(route: Route, future: Future[Any]) -> None:
    if future.exception() is None:
        _report_warmup(route, future.result())
    elif isinstance(future.exception(), _SKIPPED):
        _record_failure(route)


def _report_warmup(route: Route, kernel: Any) -> None:
    """Check the kernel against the device's limits first, which Triton does not do for a warm-up."""
    metadata = getattr(kernel, "metadata", None)
    most = SESSION.context.driver.properties(route.on_device.device)["max_shared_mem"]
    if metadata and (metadata.shared > most or metadata.num_warps * metadata.target.warp_size > 1024):
        _record_failure(route)
    else:
        _report(route)


def _record_failure(route: Route) -> None:
    """The program may catch the error and try another config, so a release must know to raise it too."""
    # An autotuner needs no such line: it passes over a config that is not built.
    if SESSION.policy.record and not TIMING.get() and not route.line.unservable:
        SESSION.record(route.line.failing())
