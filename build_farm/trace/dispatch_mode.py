"""What torch's operators do in a trace: custom ops are entered, and reads of data are answered or refused."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from build_farm.trace.branches import CHOICES, users_frame
from build_farm.trace.dispatch_bypass import SHORTCUTS
from build_farm.trace.virtual_gpu import on_gpu

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")


@cache
def _kind(operator: Any) -> str:
    name = operator.name().partition("::")[2]
    if operator.namespace not in ("aten", "prims"):
        # One in native code cannot launch a Python kernel, and its fake implementation gives the shapes.
        in_python = any(f"{operator.namespace}/{name}/{key}" in torch.library._impls for key in _KEYS)
        return "custom" if in_python else "plain"
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
        return "composite"
    if torch.Tag.data_dependent_output in operator.tags:
        return "scalar"
    if torch.Tag.dynamic_output_shape in operator.tags:
        return "shape"
    return name if name in ("_to_copy", "copy_") else "plain"


class Tracing(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, data: Mapping[str, Callable[[], Sequence[Any]]]) -> None:
        super().__init__()
        self._data = data

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else torch imports its compiler, and goes through it for every operator.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind(operator), kwargs or {}
        if kind == "plain":
            SHORTCUTS.offer(operator)
            return operator(*args, **kwargs)
        if kind == "custom":
            # On meta tensors torch would run the fake implementation: no launch, and no error.
            with self:
                return operator.redispatch(_CUDA, *args, **kwargs)
        if kind == "composite":
            # Under inference_mode these arrive whole, and a read of data may be inside.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if kind == "scalar" and on_gpu(args[0]):
            value = self._read()
            return bool(value) if operator is not torch.ops.aten._local_scalar_dense.default else _as(args[0], value)
        if kind == "_to_copy" and on_gpu(args[0]) and getattr(kwargs.get("device"), "type", "") == "cpu":
            return self._filled(args[0], kwargs.get("dtype"))
        if kind == "copy_" and on_gpu(args[1]) and not on_gpu(args[0]):
            return args[0].copy_(self._filled(args[1], None))
        try:
            return operator(*args, **kwargs)
        except (NotImplementedError, RuntimeError):
            masks = (item for item in args[1] if item is not None) if "index.Tensor" in str(operator) else None
            if kind != "shape" or (masks and all(item.dtype not in (torch.bool, torch.uint8) for item in masks)):
                raise
        remedy = "name a function that passes tensors of that shape on, or use a recording"
        return CHOICES.refuse(f"calls {operator}, whose shape depends on data that a trace lacks", remedy)

    def _read(self) -> Any:
        frame = users_frame()
        file, line = frame.f_code.co_filename, frame.f_lineno
        places = sorted(self._data, key=lambda place: (":" not in place, place == "*"))
        for place in places:
            if place in ("*", frame.f_code.co_name) or any(n.endswith(f"/{place}") for n in (f"{file}:{line}", file)):
                return CHOICES.choose((file, line, frame.f_lasti), self._data[place]())
        remedy = f'list the values to try, as in `data: {{"{os.path.basename(file)}:{line}": [0, 1]}}`'
        return CHOICES.refuse("depends on a tensor's data, which a trace lacks", remedy)

    def _filled(self, tensor: Any, dtype: Any) -> Any:
        values = torch.tensor(self._read(), dtype=dtype or tensor.dtype, device="cpu")
        return values.expand(tensor.shape).clone()


@contextmanager
def threads_too() -> Iterator[None]:
    """A dispatch mode is its thread's alone, so each thread that host code starts gets one."""
    start = threading.Thread.start

    def start_traced(thread: Any) -> None:
        run = thread.run

        def traced() -> None:
            with Tracing({}):
                run()

        thread.run = traced
        start(thread)

    threading.Thread.start = start_traced  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        threading.Thread.start = start  # type: ignore[method-assign]


def _as(tensor: Any, value: Any) -> Any:
    return bool(value) if tensor.dtype == torch.bool else float(value) if tensor.is_floating_point() else int(value)
