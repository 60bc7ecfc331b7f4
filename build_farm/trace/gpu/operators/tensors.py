"""Tensors on the virtual GPU. They are meta tensors, which have no memory, and say that they are on the GPU.

Only callers outside torch are told so: torch's own code would try to use the GPU.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from build_farm._patch import patch, private
from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu.operators import dispatch_mode, known_values
from build_farm.trace.gpu.operators.dispatch_bypass import end_bypass_in
from build_farm.trace.gpu.operators.known_values import is_virtual
from build_farm.trace.gpu.operators.placement import META, device_of, place
from build_farm.trace.gpu.products import Gpu

_FROM_DATA = ("tensor", "as_tensor", "asarray")
_FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("empty_strided", "empty_permuted", "scalar_tensor", *_FROM_DATA),
    *("arange", "linspace", "logspace", "eye", "randperm", "tril_indices", "triu_indices", "normal"),
)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_TORCH = torch.__file__.removesuffix("__init__.py")
# The parts of torch that act for the user on what a tensor's device is.
_OUTSIDE = tuple(f"{_TORCH}{part}" for part in ("amp/", "cuda/", "utils/checkpoint.py", "testing/"))
_OUTSIDE_FUNCTIONS = frozenset({"__format__", "get_default_device", "_get_device_with_index"})
_BASE = private(torch, "_C.TensorBase")
_DeviceContext = private(torch, "utils._device.DeviceContext")
_count_modes = private(torch, "_C._len_torch_function_stack")
_modes = private(torch, "overrides._get_current_function_mode_stack")
_is_outside_operator = private(torch, "_C._len_torch_dispatch_stack")
_storage_address, _true_device = private(torch.UntypedStorage, "_cdata").__get__, _BASE.device.__get__
TRUE_ADDRESSES = dict.fromkeys((torch.Tensor, torch.nn.Parameter), _BASE.data_ptr)


def install(gpu: Gpu) -> None:
    devices = _Devices(gpu)
    _patch_properties()
    _patch_moves(devices)
    _patch_attention()
    for name in ("_make_wrapper_subclass", "_make_subclass"):
        end_bypass_in(name)
    for name in _FACTORIES:
        _patch_factory(torch, name, devices, like=name.endswith("_like"))
    for name in _METHODS:
        _patch_factory(torch.Tensor, name, devices, like=True)
    torch.Tensor.new_tensor = lambda like, data, **kwargs: torch.tensor(
        data, **{"dtype": like.dtype, "device": _device(like)} | kwargs
    )
    torch.serialization.register_package(0, lambda storage: None, _load_on_gpu)


def on_gpu(tensor: Any) -> bool:
    """Whether a kernel can read this argument."""
    return not isinstance(tensor, torch.Tensor) or is_virtual(tensor) or tensor.is_pinned()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    """Replace a function with a wrapper that keeps its name and signature. Returns the original."""
    return patch(owner, name, functools.wraps(private(owner, name))(wrapper))


def _called_by_torch() -> bool:
    code = sys._getframe(2).f_code
    file = code.co_filename
    return file.startswith(_TORCH) and not file.startswith(_OUTSIDE) and code.co_name not in _OUTSIDE_FUNCTIONS


def _device(tensor: Any) -> Any:
    return device_of(tensor) if is_virtual(tensor) else _true_device(tensor)


class _Devices:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._all = [torch.device("cuda", index) for index in range(gpu.count)]

    def resolve(self, given: Any) -> Any:
        """The GPU, or in a whole program the meta device, that `given` names. None for the host."""
        device = (
            given
            if isinstance(given, torch.device)
            else torch.device("cuda", given)
            if type(given) is int
            else torch.device(given)
        )
        if device.type not in ("cuda", "meta"):
            return None
        dispatch_mode.enter()
        if device.type == "meta" and device is not META and BRANCHES.is_program and _is_outside_operator():
            return device
        index = self._gpu.current.index if device.index is None else device.index
        if index >= len(self._all):
            raise RuntimeError(f"invalid device ordinal: the virtual machine has {len(self._all)}. Set `device_count`.")
        self._gpu.is_initialized = True
        return self._all[index]


def _patch_properties() -> None:
    def device(tensor: Any) -> Any:
        if not is_virtual(tensor):
            return _true_device(tensor)
        where = device_of(tensor)
        return META if where.type == "cuda" and _called_by_torch() else where

    def is_cuda(tensor: Any) -> bool:
        return is_virtual(tensor) and not _called_by_torch() and device_of(tensor).type == "cuda"

    def is_meta(tensor: Any) -> bool:
        return is_virtual(tensor) and (_called_by_torch() or device_of(tensor).type == "meta")

    def get_device(tensor: Any) -> int:
        return (device_of(tensor).index or 0) if is_virtual(tensor) and not _called_by_torch() else -1

    def data_ptr(tensor: Any) -> int:
        """Make up an address: every meta storage starts at 0, and host code compares or passes addresses."""
        offset: int = _BASE.data_ptr(tensor)
        if not is_virtual(tensor) or not tensor.numel() or _called_by_torch():
            return offset
        return offset + _made_up_address(tensor.untyped_storage())

    def storage_ptr(storage: Any) -> int:
        is_made_up = storage.device == META and storage.nbytes() and not _called_by_torch()
        return _made_up_address(storage) if is_made_up else int(true_storage_ptr(storage))

    def type_(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = _BASE.type(tensor, *args, **kwargs)
        return result.replace(".meta.", ".cuda.") if isinstance(result, str) and not _called_by_torch() else result

    torch.Tensor.device, torch.Tensor.is_cuda, torch.Tensor.is_meta = map(property, (device, is_cuda, is_meta))
    torch.Tensor.get_device, torch.Tensor.data_ptr, torch.Tensor.type = get_device, data_ptr, type_
    torch.Tensor.const_data_ptr = data_ptr
    true_storage_ptr = patch(torch.UntypedStorage, "data_ptr", storage_ptr)


def _made_up_address(storage: Any) -> int:
    address: int = 2**46 + (_storage_address(storage) % 2**32 << 12)
    return address


def _patch_moves(devices: _Devices) -> None:
    def move(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_positional = bool(args) and isinstance(args[0], torch.device | str | int)
        given = args[0] if is_positional else kwargs.get("device")
        if given is None or (device := devices.resolve(given)) is None:
            return _BASE.to(tensor, *args, **kwargs)
        if given is META and is_virtual(tensor):
            device = device_of(tensor)
        if is_virtual(tensor) and device != device_of(tensor):
            tensor = tensor.clone()
        args, kwargs = ((META, *args[1:]), kwargs) if is_positional else (args, kwargs | {"device": META})
        place(moved := _BASE.to(tensor, *args, **kwargs), device)
        return moved

    def set_data(tensor: Any, data: Any) -> None:
        """torch exchanges a host tensor's data for a GPU tensor's, but not for a meta tensor's."""
        if is_virtual(tensor) == is_virtual(data):
            _BASE.data.__set__(tensor, data)
        else:
            private(torch, "_C._swap_tensor_impl")(tensor, data.detach().requires_grad_(tensor.requires_grad))

    def can_set_data(input: Any, from_: Any) -> bool:  # Dynamo checks these names.
        return is_compatible(input, from_) or (input.layout is from_.layout and type(from_) is torch.Tensor)

    is_compatible = patch(torch, "_has_compatible_shallow_copy_type", can_set_data)
    torch.Tensor.data = property(_BASE.data.__get__, set_data)
    torch.Tensor.to = move
    torch.Tensor.cuda = lambda tensor, device=None, *args, **kwargs: move(tensor, "cuda" if device is None else device)
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor if tensor.is_pinned() else _pinned(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor, device=None: "pinned" in vars(tensor.untyped_storage())
    torch.Tensor.record_stream = lambda tensor, stream: None


def _pinned(tensor: Any) -> Any:
    tensor.untyped_storage().pinned = True
    return tensor


def _load_on_gpu(data: Any, location: str) -> Any:
    """Restore a storage for `torch.load`."""
    if not location.startswith("cuda"):
        return None
    known_values.adopt(storage := torch.UntypedStorage(data.nbytes(), device=META), data)
    return storage


def _patch_attention() -> None:
    def attention(query: Any, *args: Any, **kwargs: Any) -> Any:
        out = attend(query, *args, **kwargs)
        # The fused back ends keep a query's [batch, position, head] order in memory.
        swapped = is_virtual(query) and query.dim() == 4 and query.stride(1) < query.stride(2)
        return out.transpose(1, 2).contiguous().transpose(1, 2) if swapped else out

    attend = wrap(torch.nn.functional, "scaled_dot_product_attention", attention)


def _patch_factory(owner: Any, name: str, devices: _Devices, *, like: bool) -> None:
    """`like` says that the default device is that of the first argument."""

    def make(*args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("device")
        if given is None and not like and _count_modes():
            # Inside `with torch.device(...)`, which does not know our wrappers for factories.
            given = next((mode.device for mode in reversed(_modes()) if isinstance(mode, _DeviceContext)), None)
            kwargs["device"] = given
        if given is not None:
            device = devices.resolve(given)
        else:
            device = device_of(args[0]) if like and args and is_virtual(args[0]) else None
        is_pinned = kwargs.pop("pin_memory", False)
        if from_data and args and isinstance(args[0], list | tuple):
            args = (_numbers(args[0]), *args[1:])
        if device is None:
            return _pinned(factory(*args, **kwargs)) if is_pinned else factory(*args, **kwargs)
        if from_data and not (args and isinstance(args[0], torch.Tensor)):
            # torch would not look at the data of a meta tensor.
            tensor = factory(*args, **kwargs | {"device": "cpu"})
            return tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        if from_data:
            return factory(args[0].to(device), *args[1:], **kwargs | {"device": META})
        kwargs["device"] = META
        place(tensor := factory(*args, **kwargs), device)
        return tensor

    from_data = name in _FROM_DATA
    factory = wrap(owner, name, make)


def _numbers(data: Any) -> Any:
    """Read the GPU tensors in a nested list, which torch would do where we cannot answer."""
    if isinstance(data, list | tuple) and any(isinstance(item, list | tuple | torch.Tensor) for item in data):
        return list(map(_numbers, data))
    return data.cpu() if isinstance(data, torch.Tensor) else data
