"""Gates on the two ways into a compiler: `triton.compile`, and the C compiler that builds Triton's shims."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from build_farm.model.errors import CompileRefusedError
from build_farm.model.targets import target_name
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton.launches import unservable_line

_launching = ContextVar("launching", default=False)
_HOW = "To permit that, allow the kernel's module, or set on_miss to `compile`."


@contextmanager
def launching() -> Iterator[None]:
    """Inside this, a launch has passed the policy and may compile."""
    token = _launching.set(True)
    try:
        yield
    finally:
        _launching.reset(token)


def check_shim(what: str) -> None:
    """A kernel that is compiled at run time needs Triton's shims; one from a release does not."""
    if SESSION.policy.strict and not SESSION.policy.allow:
        raise CompileRefusedError(f"{what} needs a C compiler, and a release is active. {_HOW}")


def install() -> None:
    # Programs hold `compile` and `compile_module_from_src` under names of their own, so patching those would
    # miss some. Each starts by calling a function of its module, and that is looked up on every call.
    compiler: Any = importlib.import_module("triton.compiler.compiler")
    builder: Any = importlib.import_module("triton.runtime.build")
    cache_key, build = compiler.get_cache_key, builder._build

    def gated_cache_key(source: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        if not _launching.get():
            _check_compile(source, backend.target)
        return cache_key(source, backend, *args, **kwargs)

    def gated_build(name: str, *args: Any, **kwargs: Any) -> Any:
        check_shim(f"Triton's module `{name}`")
        return build(name, *args, **kwargs)

    compiler.get_cache_key, builder._build = gated_cache_key, gated_build


def _check_compile(source: Any, target: Any) -> None:
    module = module_name(source.fn.__module__) if hasattr(source, "fn") else "(IR)"
    policy, kernel = SESSION.policy, f"{module}:{source.name}"
    name = target_name(target.arch if target.backend == "hip" else f"sm_{target.arch}")
    line = unservable_line(kernel, name, "it is compiled by a call of triton.compile, not by a launch")
    SESSION.record(line)
    if policy.allows(module):
        SESSION.counts.allowed += 1
        return
    SESSION.counts.misses += 1
    SESSION.log_miss(line, None if policy.strict else f"{kernel} cannot be served: {line.unservable}.")
    if policy.strict:
        raise CompileRefusedError(f"{kernel} was passed to triton.compile, and a release is active. {_HOW}")
