"""Making torch look as it does on a target. A tensor "on the GPU" is a meta tensor, which has no memory.

Only users' code is deceived. torch's own code gets the truth, since it would act on the lie.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._device

from build_farm.model.targets import Target
from build_farm.trace.branches import CHOICES
from build_farm.trace.dispatch_bypass import SHORTCUTS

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
TRUE_ADDRESSES = dict.fromkeys((torch.Tensor, torch.nn.Parameter), torch._C.TensorBase.data_ptr)


def emulate(target: Target) -> None:
    is_amd = target.backend == "hip"
    torch.version.hip, torch.version.cuda = ("7.0.0", None) if is_amd else (None, "12.8")
    _pose_cuda(target)
    _pose_tensors()
    _pose_operators()
    SHORTCUTS.watch_for_subclasses()
    for name in _FACTORIES:
        setattr(torch, name, _on_meta(getattr(torch, name), follows_default=not name.endswith("_like")))
    for name in _METHODS:
        setattr(torch.Tensor, name, _on_meta(getattr(torch.Tensor, name), follows_default=False))


def _asked_by_torch() -> bool:
    return sys._getframe(2).f_code.co_filename.startswith(_TORCH)


def _is_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


class _Idle(contextlib.nullcontext[None]):
    """A stream, an event, or a change of device: with no GPU, nothing has to wait for anything."""

    cuda_stream = 0
    device = _GPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _nothing(self, *args: Any, **kwargs: Any) -> "_Idle":
        return self

    synchronize = record = wait = wait_stream = wait_event = record_event = _nothing


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # A guess would give wrong kernels, and so would the fallback of code that catches an AttributeError.
        remedy = "give `compute_units` under `define_targets`" if name == "multi_processor_count" else "use a recording"
        CHOICES.refuse(f"reads the device's `{name}`, which a trace does not know", remedy)


def _pose_cuda(target: Target) -> None:
    name, is_amd = target.name, target.backend == "hip"
    capability = (int(name[3:-2]), int(name[-2], 16)) if is_amd else divmod(int(name[3:]), 10)
    properties = _Properties(
        name=target.device_name or name,
        major=capability[0],
        minor=capability[1],
        total_memory=_MEMORY_BYTES,
        warp_size=target.wave_size,
        shared_memory_per_block=target.lds_bytes if is_amd else 48 * 1024,
        shared_memory_per_block_optin=target.lds_bytes,
        max_threads_per_multi_processor=2048,
        gcnArchName=f"{name}:sramecc+:xnack-" if name.startswith("gfx9") else name if is_amd else target.device_name,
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
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, _answering(getattr(torch.cuda, function), answer))
    for module, function, answer in (
        (torch.backends.cuda, "is_built", True),
        (torch.accelerator, "is_available", True),
        (torch.accelerator, "current_accelerator", torch.device("cuda")),
        (torch.accelerator, "current_device_index", 0),
    ):
        setattr(module, function, _answering(getattr(module, function), answer))
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = lambda *args: 0
    torch.cuda.device = torch.cuda.device_of = torch.cuda.Stream = torch.cuda.Event = _Idle


def _answering(true: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    @functools.wraps(true)
    def function(*args: Any, **kwargs: Any) -> Any:
        return true(*args, **kwargs) if _asked_by_torch() else answer

    return function


def _pose_tensors() -> None:
    base = torch._C.TensorBase
    is_meta, to = base.is_meta.__get__, base.to

    def posed(true: Callable[[Any], Any], answer: Any) -> Callable[[Any], Any]:
        return lambda tensor: answer if is_meta(tensor) and not _asked_by_torch() else true(tensor)

    def move(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if args and _is_gpu(args[0]):
            args = (_META, *args[1:])
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = _META
        return to(tensor, *args, **kwargs)

    def data_ptr(tensor: Any) -> int:
        """Every meta storage starts at 0, and host code compares addresses, or passes them as 64-bit integers."""
        offset: int = base.data_ptr(tensor)
        if not is_meta(tensor) or not tensor.numel() or _asked_by_torch():
            return offset
        return offset + 2**46 + (int(tensor.untyped_storage()._cdata) % 2**32 << 12)

    def type_(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        found = base.type(tensor, *args, **kwargs)
        return found.replace(".meta.", ".cuda.") if isinstance(found, str) and not _asked_by_torch() else found

    torch.Tensor.data_ptr, torch.Tensor.type = data_ptr, type_
    for name, answer in (("device", _GPU), ("is_cuda", True), ("is_meta", False)):
        setattr(torch.Tensor, name, property(posed(getattr(base, name).__get__, answer)))
    torch.Tensor.get_device = posed(base.get_device, 0)
    torch.Tensor.to = move
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: to(tensor, _META)
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None


def _pose_operators() -> None:
    """Where an operator does something else on a GPU than on meta tensors."""
    functional, autocast = torch.nn.functional, torch.amp.autocast_mode.autocast
    attend, make, enter = functional.scaled_dot_product_attention, autocast.__init__, autocast.__enter__

    @functools.wraps(attend)
    def attention(query: Any, *args: Any, **kwargs: Any) -> Any:
        out = attend(query, *args, **kwargs)
        # The fused back ends keep a query's [batch, position, head] order in memory.
        swapped = query.dim() == 4 and query.stride(1) < query.stride(2)
        return out.transpose(1, 2).contiguous().transpose(1, 2) if swapped else out

    @functools.wraps(make)
    def make_autocast(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any
    ) -> None:
        self._casts_on_gpu = enabled and device_type == "cuda"
        make(self, device_type, dtype, enabled and device_type != "cuda", *args, **kw)

    @functools.wraps(enter)
    def enter_autocast(self: Any) -> Any:
        if self._casts_on_gpu:
            remedy = "pass tensors of the dtypes that it would cast to, or use a recording"
            CHOICES.refuse("uses torch.autocast, which a trace cannot follow", remedy)
        return enter(self)

    functional.scaled_dot_product_attention = attention
    autocast.__init__, autocast.__enter__ = make_autocast, enter_autocast


def _on_meta(factory: Callable[..., Any], *, follows_default: bool) -> Callable[..., Any]:

    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None and follows_default and torch._C._len_torch_function_stack():
            # Inside `with torch.device(...)`, which does not know our wrappers for factories.
            modes = reversed(torch.overrides._get_current_function_mode_stack())
            device = next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)
        if device is not None:
            kwargs["device"] = _META if device is _GPU or _is_gpu(device) else device
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def on_gpu(tensor: Any) -> bool:
    return not isinstance(tensor, torch.Tensor) or bool(torch._C.TensorBase.is_meta.__get__(tensor))
