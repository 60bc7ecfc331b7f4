"""The driver for NVIDIA GPUs: libcuda of CUDA 12 or later."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cached_property
from typing import Any, ClassVar

from build_farm.model.abi import TENSOR_MAP_BYTES, Descriptor, DirectLaunch
from build_farm.runtime.drivers.base import CLUSTER_DIMENSION, COOPERATIVE, Driver, attribute

_CLUSTER_POLICY, _SPREAD, _EARLY_START = 5, 1, 6
_MAJOR, _MINOR = 75, 76
_STATIC_SHARED, _MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER = 1, 8, 14
_PREFER_SHARED, _PROMOTE_128_BYTES = 1, 2
_DEFAULT_SHARED_BYTES, _PORTABLE_CLUSTER = 48 * 1024, 8
_PROPERTIES = {
    "max_shared_mem": 97,
    "max_num_regs": 12,
    "multiprocessor_count": 16,
    "warpSize": 10,
    "sm_clock_rate": 13,
    "mem_clock_rate": 36,
    "mem_bus_width": 37,
}


class Cuda(Driver):
    backend = "cuda"
    _names: ClassVar = {
        "init": "cuInit",
        "count": "cuDeviceGetCount",
        "module": "cuModuleLoadData",
        "function": "cuModuleGetFunction",
        "launch": "cuLaunchKernel",
        "pointer": "cuPointerGetAttribute",
        "allocate": "cuMemAllocAsync",
        "free": "cuMemFreeAsync",
        "synchronize": "cuCtxSynchronize",
    }

    def current_device(self) -> int:
        device = c_int()
        # As in the CUDA runtime, a thread with no context is on device 0.
        return 0 if self._function("cuCtxGetDevice")(byref(device)) else device.value

    def set_device(self, device: int) -> None:
        self.attach(device)

    def attach(self, device: int) -> bool:
        if self._get(c_void_p, "cuCtxGetCurrent") and self.current_device() == device:
            return False
        context = self._get(c_void_p, "cuDevicePrimaryCtxRetain", self._get(c_int, "cuDeviceGet", device))
        self._call("cuCtxSetCurrent", c_void_p(context))
        return True

    def architecture(self, device: int) -> str:
        return f"sm_{self._attribute(_MAJOR, device)}{self._attribute(_MINOR, device)}"

    def properties(self, device: int) -> dict[str, Any]:
        return {name: self._attribute(number, device) for name, number in _PROPERTIES.items()}

    def _attribute(self, number: int, device: int) -> int:
        return self._get(c_int, "cuDeviceGetAttribute", number, device)

    def load(self, code: bytes, launch: DirectLaunch, device: int) -> int:
        self.attach(device)
        function = self._load_function(code, launch.symbol)
        handle = c_void_p(function)
        if launch.dynamic_lds_bytes > _DEFAULT_SHARED_BYTES:
            static = self._get(c_int, "cuFuncGetAttribute", _STATIC_SHARED, handle)
            limit = self._attribute(_PROPERTIES["max_shared_mem"], device) - static
            self._call("cuFuncSetCacheConfig", handle, _PREFER_SHARED)
            self._call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, limit)
        if launch.cluster > _PORTABLE_CLUSTER:
            self._call("cuFuncSetAttribute", handle, _NON_PORTABLE_CLUSTER, 1)
        return function

    def attributes(self, launch: DirectLaunch) -> list[bytes]:
        encoded = [attribute(_EARLY_START, 1)] if launch.early_start else []
        if launch.cooperative:
            encoded.append(attribute(COOPERATIVE, 1))
        if launch.cluster > 1:
            encoded += [attribute(CLUSTER_DIMENSION, launch.cluster, 1, 1), attribute(_CLUSTER_POLICY, _SPREAD)]
        return encoded

    def entry_point(self, launch: DirectLaunch) -> tuple[Any, bool]:
        return self._function("cuLaunchKernelEx"), True

    def tensor_map(
        self,
        descriptor: Descriptor,
        element_type: int,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        *,
        fill_with_nan: bool,
    ) -> bytes:
        """Encode a TMA descriptor. `shape` and `strides` count elements, outermost dimension first."""
        rank, size = len(shape), descriptor.element_bytes
        buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % TENSOR_MAP_BYTES
        self._call(
            "cuTensorMapEncodeTiled",
            c_void_p(aligned),
            element_type,
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*reversed(shape)),
            (c_uint64 * rank)(*(stride * size for stride in reversed(strides[:-1]))),
            (c_uint32 * rank)(*reversed(descriptor.block)),
            (c_uint32 * rank)(*[1] * rank),
            0,
            descriptor.swizzle,
            _PROMOTE_128_BYTES,
            int(fill_with_nan),
        )
        # Drivers up to 13.1 set a bit that is safe only for tensors of 128 KiB and more. CUTLASS clears it too.
        span = 1 + size * sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if span < 128 * 1024 and self._version <= 13010:
            c_uint64.from_address(aligned + 8).value &= ~(1 << 21)
        return ctypes.string_at(aligned, TENSOR_MAP_BYTES)

    @cached_property
    def _version(self) -> int:
        return self._get(c_int, "cuDriverGetVersion")

    def describe(self, status: int) -> str:
        text = c_char_p()
        self._function("cuGetErrorString")(status, byref(text))
        return f"{(text.value or b'unknown error').decode()} ({status})"
