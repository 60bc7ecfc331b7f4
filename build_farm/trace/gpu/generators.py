"""Random generators of the virtual GPU. Like a real one's, their state is a seed and an offset."""

import struct
from typing import Any

import torch

from build_farm._patch import patch
from build_farm.trace.gpu.operators.known_values import STATE

_HostGenerator: Any = torch.Generator
_LAYOUT = struct.Struct("<QQ")


class _GpuGenerator(_HostGenerator):  # type: ignore[misc]
    """To torch's operators it is a generator of the host."""

    device: Any = None
    _offset = 0

    def manual_seed(self, seed: int) -> Any:
        self._offset = 0
        return super().manual_seed(seed)

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Any:
        self._offset = offset
        return self

    def get_state(self) -> Any:
        return torch.frombuffer(bytearray(_LAYOUT.pack(self.initial_seed(), self._offset)), dtype=torch.uint8)

    def set_state(self, state: Any) -> Any:
        seed, offset = _LAYOUT.unpack(bytes(state.tolist()))
        return self.manual_seed(seed).set_offset(offset)


def _new_generator(device: Any) -> Any:
    generator = _GpuGenerator()
    generator.device = device
    return generator


class _AnyGenerator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
        return _new_generator(device) if device.type in ("cuda", "meta") else _HostGenerator(device)


class Generator(metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`."""


def install(devices: int) -> None:
    def seed_all(seed: int) -> None:
        original(seed)
        if STATE.generator is not None:
            STATE.generator.manual_seed(int(seed))

    torch.Generator = Generator
    patch(torch.cuda, "default_generators", [_new_generator(torch.device("cuda", index)) for index in range(devices)])
    original = patch(torch.cuda, "manual_seed_all", seed_all)
