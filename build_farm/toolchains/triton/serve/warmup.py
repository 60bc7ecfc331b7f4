"""Warm-ups that no variant serves: those that are deferred, and those under `triton.AsyncCompileMode`."""

import contextvars
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

import triton
from triton.compiler.compiler import CompiledKernel

from build_farm._patch import patch, private
from build_farm.serving.misses import Miss
from build_farm.serving.session import SESSION

_ASYNC_MODE = private(triton.runtime, "_async_compile.active_mode")


def install() -> None:
    def submit_in_context(mode: Any, key: str, compile_it: Callable[[], Any], *rest: Any) -> Any:
        """The pool's thread must know that the policy has permitted this compile."""
        return submit(mode, key, partial(contextvars.copy_context().run, compile_it), *rest)

    submit = patch(triton.AsyncCompileMode, "submit", submit_in_context)


def is_deferred(miss: Miss) -> bool:
    """Return whether a warm-up's miss waits until its kernel is used."""
    # The JIT raises nothing at such a warm-up either: it checks the hardware's limits at the launch.
    if miss.refused and (miss.exceeds_limits or getattr(_ASYNC_MODE.get(), "ignore_errors", False)):
        return True
    return SESSION.policy.defer_warmup and bool(SESSION.catalogs) and not miss.allowed


class DeferredKernel(CompiledKernel):  # type: ignore[misc]
    """What a deferred warm-up returns. Its miss comes when the program launches it, or asks about its code."""

    def __init__(self, resolve: Callable[[], Any], *, fits: bool = True) -> None:
        self._resolve = resolve
        self._fits = fits

    def __del__(self) -> None:
        """Do nothing: no code was loaded."""

    def _init_handles(self) -> None:
        """Loading is part of warming up, but it is here that the JIT finds that a kernel does not fit."""
        if not self._fits:
            self._resolve()

    def result(self, ignore_errors: bool = False) -> Self:
        return self

    @cached_property
    def _kernel(self) -> Any:
        kernel = self._resolve()
        kernel._init_handles()
        return kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._kernel, name)

    @property
    def run(self) -> Any:
        return self._kernel.run

    def __getitem__(self, grid: Any) -> Any:
        return self._kernel[grid]
