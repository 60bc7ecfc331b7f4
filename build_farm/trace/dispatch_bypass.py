"""Letting allocations and views pass by our dispatch mode, which would triple the cost of a typical call."""

import functools
from typing import Any

import torch


class Shortcuts:
    def __init__(self) -> None:
        self._library: Any = torch.library.Library("aten", "IMPL")
        self._taken: set[Any] = set()

    def watch_for_subclasses(self) -> None:
        """A tensor subclass with its own dispatch needs the key that a shortcut skips, so the first one ends them."""
        for name in ("_make_wrapper_subclass", "_make_subclass"):
            setattr(torch.Tensor, name, staticmethod(self._watched(getattr(torch.Tensor, name))))

    def _watched(self, make: Any) -> Any:
        @functools.wraps(make)
        def watched(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if self._library and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                self._library._destroy()
                self._library = None
            return make(cls, *args, **kwargs)

        return watched

    def offer(self, operator: Any) -> None:
        if self._library and operator not in self._taken:
            self._taken.add(operator)
            if operator.namespace == "aten" and (operator.is_view or "empty" in operator.name()):
                for key in ("Python", "PythonTLSSnapshot"):
                    self._library.impl(operator, torch.library.fallthrough_kernel, key)


SHORTCUTS = Shortcuts()
