"""What torch's operators do on the virtual GPU: custom ops are entered, values are followed, and reads are answered."""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from build_farm._patch import patch, private
from build_farm.trace.gpu.operators import known_values, placement, reads
from build_farm.trace.gpu.operators.dispatch_bypass import bypass_if_safe, has_own_dispatch
from build_farm.trace.gpu.operators.known_values import is_virtual, tensors_in

_DispatchMode: Any = private(torch, "utils._python_dispatch.TorchDispatchMode")
_CUDA, _CPU = (private(torch, "_C.DispatchKeySet")(private(torch, f"_C.DispatchKey.{key}")) for key in ("CUDA", "CPU"))
_COMPOSITE = private(torch, "_C.DispatchKey.CompositeImplicitAutograd")
_PYTHON_KERNELS = private(torch, "library._impls")
_has_kernel = private(torch, "_C._dispatch_has_kernel_for_dispatch_key")
_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "")
_ATEN = torch.ops.aten


@cache
def _kind(operator: Any) -> str:
    name = operator.name().partition("::")[2]
    if operator.namespace not in ("aten", "prims"):
        # A native operator cannot launch a Python kernel, and its fake implementation gives the shapes.
        in_python = any(f"{operator.namespace}/{name}/{key}" in _PYTHON_KERNELS for key in _KEYS)
        return "custom" if in_python else "plain"
    # Under inference_mode these arrive whole, and a copy or a read of data may be inside.
    if _has_kernel(operator.name(), _COMPOSITE):
        return "composite"
    if operator.is_view or "empty" in name or torch.Tag.inplace_view in operator.tags:
        return "no data"
    if torch.Tag.data_dependent_output in operator.tags:
        return "scalar"
    if torch.Tag.dynamic_output_shape in operator.tags:
        return "shape"
    return name if name in ("_to_copy", "copy_") else "plain"


class _TracingMode(_DispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, and goes through it for every operator.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_own_dispatch, types)):
            return NotImplemented  # The subclass goes first, and what it calls comes back here.
        kind, kwargs = _kind(operator), kwargs or {}
        device = getattr(kwargs.get("device"), "type", None)
        if device == "cuda" and kind != "custom":
            kwargs["device"] = placement.META
        if kwargs.get("pin_memory") and kind != "custom":
            kwargs["pin_memory"] = False
        if kind == "no data":
            bypass_if_safe(operator)
            return operator(*args, **kwargs)
        if kind == "composite":
            with self:
                return private(operator, "_op_dk")(_COMPOSITE, *args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        on_gpu = device in ("cuda", "meta") or any(map(is_virtual, inputs))
        if kind == "custom":
            # On meta tensors torch would run the fake implementation: no launch, and no error.
            with self:
                return operator.redispatch(_CUDA if on_gpu or not inputs else _CPU, *args, **kwargs)
        if not on_gpu:
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":  # Their schemas do not say what they write.
            known_values.overwrite(inputs)
            return operator(*args, **kwargs)
        if kind == "scalar":
            return reads.scalar(operator, args, kwargs)
        if kind == "_to_copy" and device == "cpu":
            result = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="cpu")
            return result.copy_(reads.values_of(args[0], result.dtype))
        if kind == "copy_" and not is_virtual(args[0]):
            return args[0].copy_(reads.values_of(args[1], args[1].dtype))
        result = (_run_shaped_by_data if kind == "shape" else _run)(operator, args, kwargs, inputs)
        placement.inherit(result, inputs)
        return result


def _run(operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    result = operator(*args, **kwargs)
    known_values.follow(operator, args, kwargs, inputs, result)
    return result


def _run_shaped_by_data(operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    if operator is _ATEN.masked_select.default:
        data, mask = torch.broadcast_tensors(*args)
        operator, args = _ATEN.index.Tensor, (data, [mask])
    if operator is _ATEN.index.Tensor:
        args = (args[0], reads.with_indexes(operator, args[1]))
        return _run(operator, args, kwargs, tensors_in(args))
    try:
        return _run(operator, args, kwargs, inputs)
    except RuntimeError:  # Some are told their size, as `repeat_interleave` may be.
        pass
    return reads.shaped_by_data(operator, args, kwargs)


class _Entered(threading.local):
    mode: Any = None


_entered = _Entered()


def enter() -> None:
    """Give this thread a dispatch mode for the rest of its life. Modes are thread-local."""
    if _entered.mode is None:
        _entered.mode = _TracingMode().__enter__()


def install() -> None:
    def run_traced(run: Callable[[], None]) -> None:
        with _TracingMode() as _entered.mode:
            run()

    def start_traced(thread: Any) -> None:
        thread.run = partial(run_traced, thread.run)
        start(thread)

    start = patch(threading.Thread, "start", start_traced)
    enter()
