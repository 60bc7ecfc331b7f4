"""Lets allocations and views skip our dispatch mode, which would triple the cost of a typical call."""

import functools
from typing import Any

import torch

from build_farm._patch import patch, private

_library = torch.library.Library("aten", "IMPL")


@functools.cache
def bypass_if_safe(operator: Any) -> None:
    if _library.m and operator.namespace == "aten" and (operator.is_view or "empty" in operator.name()):
        for key in ("Python", "PythonTLSSnapshot"):
            _library.impl(operator, torch.library.fallthrough_kernel, key)


def has_own_dispatch(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def end_bypass_in(constructor: str) -> None:
    """Patch a constructor of tensor subclasses. One with its own dispatch needs the keys that are bypassed."""

    def make(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if _library.m and has_own_dispatch(cls):
            private(_library, "_destroy")()
        return original(cls, *args, **kwargs)

    original = patch(torch.Tensor, constructor, staticmethod(make))
    functools.update_wrapper(make, original)
