"""What takes the place of `JITFunction.run`: every `kernel[grid](...)` comes through here."""

import enum
from typing import Any

import triton
from triton.runtime.jit import JITFunction

from build_farm.model.errors import KnownFailureError
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton.serve import guards
from build_farm.toolchains.triton.serve.routes import Route, Site

_DRIVER = triton.runtime.driver
_COUNTS = SESSION.counts
_SITES = "_build_farm_sites"
_jit_run = JITFunction.run


class Asking(enum.IntEnum):
    """Our autotuner's questions. They travel in `warmup`, which every decorator passes on untouched."""

    # Launch if that needs no compile, and else raise NotBuiltError.
    IF_BUILT = 0
    # Launch nothing, and return the Route.
    WHICH_ROUTE = 2


_WHICH_ROUTE = Asking.WHICH_ROUTE


class NotBuiltError(Exception):
    def __init__(self, route: Route) -> None:
        self.route = route


def site_of(jit: Any, device: int) -> Site:
    sites: dict[int, Site] = jit.__dict__.get(_SITES) or jit.__dict__.setdefault(_SITES, {})
    site = sites.get(device)
    if site is None or site.policy is not SESSION.policy or not site.identity.holds():
        site = sites[device] = Site(jit, device)
    return site


def run(self: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> Any:
    active = _DRIVER.active
    device = active.get_current_device()
    site = site_of(self, device)
    values, key = site.binder(*args, **kwargs)
    try:
        route = site.routes[key, len(args)]
        if route.watched:
            route = site.route((key, len(args)), values, kwargs)
    except KeyError:
        route = site.route((key, len(args)), values, kwargs)
    except TypeError:  # An option such as `extern_libs` cannot be hashed.
        route = site.route(repr((key, len(args))), values, kwargs)
    if warmup is _WHICH_ROUTE:
        return route

    served = route.served
    if served is None:
        if warmup is Asking.IF_BUILT and not route.compiled:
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
    site = route.site
    # Whatever the policy: compiling this one could take the process down.
    if route.known_failure:
        _COUNTS.misses += 1
        raise KnownFailureError(route.known_failure)
    if site.allowed:
        _COUNTS.allowed += 1
    else:
        _COUNTS.misses += 1
        if site.policy.strict:
            SESSION.log_miss(route.line, None)
            kind, explanation = route.miss
            raise kind(explanation)
    with guards.launching():
        kernel = _jit_run(site.jit, *args, **kwargs)
    # Only now: a config that Triton refuses must not end up in a manifest.
    if not route.compiled and not (kwargs["warmup"] and _overflows(kernel, site.device)):
        route.compiled = True
        SESSION.record(route.line)
        if SESSION.catalogs and not site.allowed:
            SESSION.log_miss(route.line, route.miss[1])
    return kernel


def _overflows(kernel: Any, device: int) -> bool:
    """A warm-up loads nothing, so Triton has not yet asked whether the kernel fits."""
    metadata, most = getattr(kernel, "metadata", None), SESSION.context.driver.properties(device)["max_shared_mem"]
    return bool(metadata and (metadata.shared > most or metadata.num_warps * metadata.target.warp_size > 1024))
