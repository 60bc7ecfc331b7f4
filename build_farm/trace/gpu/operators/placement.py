"""The device that a meta tensor stands for: the first GPU, unless its storage is marked with another device."""

from collections.abc import Sequence
from typing import Any

import torch

from build_farm.trace.gpu.operators.known_values import is_virtual, tensors_in

# What torch's own code is told of a GPU tensor. Only this very object means the GPU when it comes back.
META = torch.device("meta")
FIRST_GPU = torch.device("cuda", 0)


class _Marks:
    exist = False


def device_of(tensor: Any) -> Any:
    if _Marks.exist and tensor.layout is torch.strided:
        return vars(tensor.untyped_storage()).get("place", FIRST_GPU)
    return FIRST_GPU


def place(tensor: Any, device: Any) -> None:
    if (_Marks.exist or device != FIRST_GPU) and tensor.layout is torch.strided:
        _Marks.exist = True
        tensor.untyped_storage().place = device


def inherit(result: Any, inputs: Sequence[Any]) -> None:
    """Put an operator's results where its inputs are."""
    if _Marks.exist and (first := next(filter(is_virtual, inputs), None)) is not None:
        for tensor in filter(is_virtual, tensors_in([result])):
            place(tensor, device_of(first))
