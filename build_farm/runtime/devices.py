"""The device and the stream that a launch goes to."""

import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from build_farm._patch import private
from build_farm.model.errors import ArgumentError, UsageError
from build_farm.model.targets import Backend, target_name
from build_farm.runtime.drivers.base import Driver
from build_farm.runtime.drivers.libraries import find_driver


def torch_cuda() -> Any:
    """Return `torch.cuda`, if the program has a torch that sees a GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_available() else None


class Context:
    """The current device and stream: torch's once torch has initialized the GPU, and the driver's until then."""

    def __init__(self, wanted: Collection[Backend]) -> None:
        """Start the driver. torch starts it if it can, since servers ask torch whether it is still safe to fork."""
        if cuda := torch_cuda():
            cuda.current_device()
        self.driver: Driver = find_driver(wanted)
        self.device: Callable[[], int] = self._device_until_torch
        self.stream: Callable[[int], int] = self._stream_until_torch
        self.target: Callable[[int], str] = cache(lambda device: target_name(self.driver.architecture(device)))

    def _device_until_torch(self) -> int:
        return self.device() if self._follow_torch() else self.driver.current_device()

    def _stream_until_torch(self, device: int) -> int:
        return self.stream(device) if self._follow_torch() else 0

    def _follow_torch(self) -> bool:
        torch: Any = sys.modules.get("torch")
        cuda = getattr(torch, "cuda", None)
        if cuda is None or not cuda.is_initialized():
            return False
        try:  # The private functions cost a tenth of the public ones.
            self.stream = private(torch, "_C._cuda_getCurrentRawStream")
            self.device = private(torch, "_C._cuda_getDevice")
        except UsageError:
            self.stream, self.device = lambda device: cuda.current_stream(device).cuda_stream, cuda.current_device
        return True


def stream_handle(stream: Any) -> int:
    """Return the raw handle of an integer, a ctypes pointer, or a stream of torch, CuPy or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for name in ("cuda_stream", "ptr", "value"):
        stream = getattr(stream, name, stream) or 0
    if not isinstance(stream, int) or not 0 <= stream < 2**64:
        raise ArgumentError(f"stream= takes a raw handle, or a torch or CuPy stream, not {stream!r}")
    return stream
