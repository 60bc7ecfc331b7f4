"""Patches torch to look as it does on a target. A tensor "on the GPU" is a meta tensor, which has no memory.

The patches apply only to callers outside torch, whose own code would otherwise try to use the GPU.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from build_farm._patch import patch, private
from build_farm.model.modes import overlaid
from build_farm.model.targets import Target, version_of
from build_farm.trace.branches import BRANCHES
from build_farm.trace.dispatch_bypass import end_bypass_in

_MEMORY_BYTES = 192 * 2**30
_FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("empty_strided", "empty_permuted", "tensor", "as_tensor", "asarray", "scalar_tensor"),
    *("arange", "linspace", "logspace", "eye", "randperm", "tril_indices", "triu_indices", "normal"),
)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")
_TORCH = torch.__file__.removesuffix("__init__.py")
_GPU, _META = torch.device("cuda", 0), torch.device("meta")
_BASE = private(torch, "_C.TensorBase")
_DeviceContext = private(torch, "utils._device.DeviceContext")
_count_modes = private(torch, "_C._len_torch_function_stack")
_modes = private(torch, "overrides._get_current_function_mode_stack")
_storage_address, _is_meta = private(torch.UntypedStorage, "_cdata").__get__, _BASE.is_meta.__get__
TRUE_ADDRESSES = dict.fromkeys((torch.Tensor, torch.nn.Parameter), _BASE.data_ptr)


def emulate(target: Target) -> None:
    torch.version.hip, torch.version.cuda = ("7.0.0", None) if target.backend == "hip" else (None, "12.8")
    _patch_cuda(target)
    _patch_tensors()
    _patch_operators()
    for name in ("_make_wrapper_subclass", "_make_subclass"):
        end_bypass_in(name)
    for name in _FACTORIES:
        _allocate_on_meta(torch, name, follows_default=not name.endswith("_like"))
    for name in _METHODS:
        _allocate_on_meta(torch.Tensor, name, follows_default=False)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """Replace a function with a wrapper that keeps its name and signature. Returns the original."""
    return patch(owner, name, functools.wraps(private(owner, name))(wrapper))


def _called_by_torch() -> bool:
    return sys._getframe(2).f_code.co_filename.startswith(_TORCH)


def _is_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


class _NoOp(contextlib.nullcontext[None]):
    """A stream, an event, or a change of device: with no GPU, nothing has to wait for anything."""

    cuda_stream = 0
    device = _GPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _nothing(self, *args: Any, **kwargs: Any) -> "_NoOp":
        return self

    synchronize = record = wait = wait_stream = wait_event = record_event = _nothing


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # A guess would give wrong kernels, and so would the fallback of code that catches an AttributeError.
        remedy = "give `compute_units` under `define_targets`" if name == "multi_processor_count" else "use a recording"
        BRANCHES.refuse(f"reads the device's `{name}`, which a trace does not know", remedy)


def _patch_cuda(target: Target) -> None:
    name, is_amd = target.name, target.backend == "hip"
    capability = version_of(name)
    properties = _Properties(
        name=target.device_name or name,
        major=capability[0],
        minor=capability[1],
        total_memory=_MEMORY_BYTES,
        warp_size=target.wave_size,
        shared_memory_per_block=target.lds_bytes if is_amd else 48 * 1024,
        shared_memory_per_block_optin=target.lds_bytes,
        max_threads_per_multi_processor=2048,
        gcnArchName=":".join([name, *overlaid(("sramecc+", "xnack-"), target.modes)])
        if name.startswith("gfx9")
        else name
        if is_amd
        else target.device_name,
    )
    if target.compute_units:
        properties.multi_processor_count = target.compute_units
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache"), None),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _NoOp()),
    }
    for function, answer in answers.items():
        _answer(torch.cuda, function, answer)
    _answer(torch.backends.cuda, "is_built", True)
    _answer(torch.accelerator, "is_available", True)
    _answer(torch.accelerator, "current_accelerator", torch.device("cuda"))
    _answer(torch.accelerator, "current_device_index", 0)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = lambda *args: 0
    torch.cuda.device = torch.cuda.device_of = torch.cuda.Stream = torch.cuda.Event = _NoOp


def _answer(module: Any, name: str, answer: Any) -> None:
    original = _wrap(module, name, lambda *args, **kwargs: original(*args, **kwargs) if _called_by_torch() else answer)


def _patch_tensors() -> None:
    def on_meta(original: Callable[[Any], Any], answer: Any) -> Callable[[Any], Any]:
        return lambda tensor: answer if _is_meta(tensor) and not _called_by_torch() else original(tensor)

    def move(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if args and _is_gpu(args[0]):
            args = (_META, *args[1:])
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = _META
        return _BASE.to(tensor, *args, **kwargs)

    def data_ptr(tensor: Any) -> int:
        """Make up an address: every meta storage starts at 0, and host code compares or passes addresses."""
        offset: int = _BASE.data_ptr(tensor)
        if not _is_meta(tensor) or not tensor.numel() or _called_by_torch():
            return offset
        return offset + 2**46 + (int(_storage_address(tensor.untyped_storage())) % 2**32 << 12)

    def type_(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = _BASE.type(tensor, *args, **kwargs)
        return result.replace(".meta.", ".cuda.") if isinstance(result, str) and not _called_by_torch() else result

    torch.Tensor.data_ptr, torch.Tensor.type = data_ptr, type_
    for name, answer in (("device", _GPU), ("is_cuda", True), ("is_meta", False)):
        setattr(torch.Tensor, name, property(on_meta(getattr(_BASE, name).__get__, answer)))
    torch.Tensor.get_device = on_meta(_BASE.get_device, 0)
    torch.Tensor.to = move
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: _BASE.to(tensor, _META)
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None


def _patch_operators() -> None:
    """Patch the operators that behave differently on a GPU and on meta tensors."""

    def attention(query: Any, *args: Any, **kwargs: Any) -> Any:
        out = attend(query, *args, **kwargs)
        # The fused back ends keep a query's [batch, position, head] order in memory.
        swapped = query.dim() == 4 and query.stride(1) < query.stride(2)
        return out.transpose(1, 2).contiguous().transpose(1, 2) if swapped else out

    def init(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any) -> None:
        self._casts_on_gpu = enabled and device_type == "cuda"
        make(self, device_type, dtype, enabled and device_type != "cuda", *args, **kw)

    def enter_autocast(self: Any) -> Any:
        if self._casts_on_gpu:
            remedy = "pass tensors of the dtypes that it would cast to, or use a recording"
            BRANCHES.refuse("uses torch.autocast, which a trace cannot follow", remedy)
        return enter(self)

    attend = _wrap(torch.nn.functional, "scaled_dot_product_attention", attention)
    make, enter = _wrap(torch.autocast, "__init__", init), _wrap(torch.autocast, "__enter__", enter_autocast)


def _allocate_on_meta(owner: Any, name: str, *, follows_default: bool) -> None:
    def make(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None and follows_default and _count_modes():
            # Inside `with torch.device(...)`, which does not know our wrappers for factories.
            device = next((mode.device for mode in reversed(_modes()) if isinstance(mode, _DeviceContext)), None)
        if device is not None:
            kwargs["device"] = _META if device is _GPU or _is_gpu(device) else device
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    factory = _wrap(owner, name, make)


def on_gpu(tensor: Any) -> bool:
    return not isinstance(tensor, torch.Tensor) or bool(_is_meta(tensor))
