"""What torch's operators do in a trace: custom ops are entered, and reads of data are answered or refused."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from build_farm._patch import patch, private
from build_farm.trace.branches import BRANCHES, user_frame
from build_farm.trace.dispatch_bypass import bypass_if_safe
from build_farm.trace.virtual_gpu import on_gpu

_DispatchMode: Any = private(torch, "utils._python_dispatch.TorchDispatchMode")
_CUDA = private(torch, "_C.DispatchKeySet")(private(torch, "_C.DispatchKey.CUDA"))
_COMPOSITE = private(torch, "_C.DispatchKey.CompositeImplicitAutograd")
_PYTHON_KERNELS = private(torch, "library._impls")
_has_kernel = private(torch, "_C._dispatch_has_kernel_for_dispatch_key")
_ITEM = private(torch, "ops.aten._local_scalar_dense.default")
_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")


@cache
def _kind(operator: Any) -> str:
    name = operator.name().partition("::")[2]
    if operator.namespace not in ("aten", "prims"):
        # A native operator cannot launch a Python kernel, and its fake implementation gives the shapes.
        in_python = any(f"{operator.namespace}/{name}/{key}" in _PYTHON_KERNELS for key in _KEYS)
        return "custom" if in_python else "plain"
    if _has_kernel(operator.name(), _COMPOSITE):
        return "composite"
    if torch.Tag.data_dependent_output in operator.tags:
        return "scalar"
    if torch.Tag.dynamic_output_shape in operator.tags:
        return "shape"
    return name if name in ("_to_copy", "copy_") else "plain"


class TracingMode(_DispatchMode):  # type: ignore[misc]
    def __init__(self, data: Mapping[str, Callable[[], Sequence[Any]]]) -> None:
        super().__init__()
        self._data = data

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, and goes through it for every operator.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind(operator), kwargs or {}
        if kind == "plain":
            bypass_if_safe(operator)
            return operator(*args, **kwargs)
        if kind == "custom":
            # On meta tensors torch would run the fake implementation: no launch, and no error.
            with self:
                return operator.redispatch(_CUDA, *args, **kwargs)
        if kind == "composite":
            # Under inference_mode these arrive whole, and a read of data may be inside.
            with self:
                return private(operator, "_op_dk")(_COMPOSITE, *args, **kwargs)
        if kind == "scalar" and on_gpu(args[0]):
            value = self._read()
            return bool(value) if operator is not _ITEM else _scalar_like(args[0], value)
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
        return BRANCHES.refuse(f"calls {operator}, whose shape depends on data that a trace lacks", remedy)

    def _read(self) -> Any:
        frame = user_frame()
        file, line = frame.f_code.co_filename, frame.f_lineno
        places = sorted(self._data, key=lambda place: (":" not in place, place == "*"))
        for place in places:
            if place in ("*", frame.f_code.co_name) or any(n.endswith(f"/{place}") for n in (f"{file}:{line}", file)):
                return BRANCHES.choose((file, line, frame.f_lasti), self._data[place]())
        remedy = f'list the values to try, as in `data: {{"{os.path.basename(file)}:{line}": [0, 1]}}`'
        return BRANCHES.refuse("depends on a tensor's data, which a trace lacks", remedy)

    def _filled(self, tensor: Any, dtype: Any) -> Any:
        values = torch.tensor(self._read(), dtype=dtype or tensor.dtype, device="cpu")
        return values.expand(tensor.shape).clone()


@contextmanager
def traced_threads() -> Iterator[None]:
    """Give each thread that host code starts a dispatch mode, since modes are thread-local."""

    def run_traced(run: Callable[[], None]) -> None:
        with TracingMode({}):
            run()

    def start_traced(thread: Any) -> None:
        thread.run = partial(run_traced, thread.run)
        start(thread)

    start = patch(threading.Thread, "start", start_traced)
    try:
        yield
    finally:
        patch(threading.Thread, "start", start)


def _scalar_like(tensor: Any, value: Any) -> Any:
    return bool(value) if tensor.dtype == torch.bool else float(value) if tensor.is_floating_point() else int(value)
