"""The replacement for `JITFunction.run`: every `kernel[grid](...)` comes through here."""

import enum
from typing import Any

import triton
from triton.runtime.jit import JITFunction

from build_farm.serving.misses import decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton.serve import guards
from build_farm.toolchains.triton.serve.routes import KernelOnDevice, Route
from build_farm.toolchains.triton.settings import current as current_settings

_DRIVER = triton.runtime.driver
_COUNTS = SESSION.counts
_BY_DEVICE = "_build_farm_by_device"
_jit_run = JITFunction.run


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


def run(self: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> Any:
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
        return _miss(route, args, kwargs | {"grid": grid, "warmup": bool(warmup)})
    if route.exact:
        _COUNTS.hits += 1
    else:
        _COUNTS.inexact_hits += 1
    for hook in self.pre_run_hooks:
        hook(*args, **kwargs)
    if not warmup:
        grid = grid(dict(zip(self.arg_names, values, strict=False))) if callable(grid) else grid
        served.launch(grid, active.get_current_stream(device), values)
    return served


def _miss(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    decide_miss(route.miss)
    token = guards.LAUNCHING.set(True)
    try:
        kernel = _jit_run(route.on_device.jit, *args, **kwargs)
    finally:
        guards.LAUNCHING.reset(token)
    if not route.compiled and not (kwargs["warmup"] and _exceeds_limits(kernel, route.on_device.device)):
        route.compiled = True
        route.miss.report_compiled()
    return kernel


def _exceeds_limits(kernel: Any, device: int) -> bool:
    """Check a kernel against the device's limits, which Triton does not do for a warm-up."""
    metadata, most = getattr(kernel, "metadata", None), SESSION.context.driver.properties(device)["max_shared_mem"]
    return bool(metadata and (metadata.shared > most or metadata.num_warps * metadata.target.warp_size > 1024))
