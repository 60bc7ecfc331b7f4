"""Makes a traced call's arguments for one point."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from build_farm.model.arguments import SMALL_BYTES
from build_farm.model.calls import AnyOperand, Collection, TensorOperand
from build_farm.model.ops import contiguous_strides, element_on
from build_farm.model.shapes.expressions import parse_formula
from build_farm.model.targets import Target
from build_farm.model.values import TORCH_DTYPES
from build_farm.trace.branches import TraceError

Maker = Callable[[Mapping[str, Any]], Any]
_META = torch.device("meta")


class Operands:
    def __init__(self, target: Target, backward: bool, resolve: Callable[[str], Any]) -> None:
        fp8 = TORCH_DTYPES[element_on("fp8", target.name)]
        dtypes = {short: getattr(torch, fp8 if name == "fp8" else name, None) for short, name in TORCH_DTYPES.items()}
        self._dtypes = dtypes | {f"torch.{name}": dtype for name, dtype in dtypes.items()}
        self._backward = backward
        self._resolve = resolve

    def maker(self, operand: AnyOperand) -> Maker:
        if isinstance(operand, TensorOperand):
            return self._tensor(operand)
        if isinstance(operand, Collection):
            makers = {key: self.maker(item) for key, item in operand.items.items()}
            if operand.kind == "dict":
                return lambda point: {key: make(point) for key, make in makers.items()}
            gather = tuple if operand.kind == "tuple" else list
            return lambda point: gather(makers[str(at)](point) for at in range(len(makers)))
        if operand.kind == "formula":
            formula = parse_formula(operand.value)[0]
            return lambda point: self._dtypes.get(v, v) if isinstance(v := formula(point), str) else v
        value = operand.value
        if operand.kind != "literal":
            value = self._dtypes[value] if operand.kind == "dtype" else self._resolve(value)
        elif isinstance(value, dict):
            value = float(value["float"])
        return lambda point: value

    def _tensor(self, operand: TensorOperand) -> Maker:
        shape_at = parse_formula(operand.shape)[0]
        strides_at = parse_formula(operand.strides)[0] if operand.strides else None
        empty = getattr(torch.empty, "__wrapped__", torch.empty)
        plain = not (strides_at or operand.unaligned or operand.large)

        def make(point: Mapping[str, Any]) -> Any:
            dtype, shape = self._dtypes.get(point.get(operand.dtype, operand.dtype)), shape_at(point)
            if dtype is None or float in map(type, shape):
                given = f"{point.get(operand.dtype, operand.dtype)}[{operand.shape.rstrip(',')}]"
                raise TraceError(f"invalid tensor `{given}`", "give a dtype and whole numbers; divide with `//`")
            if plain:
                tensor = empty(shape, dtype=dtype, device=_META)
            else:
                strides = strides_at(point) if strides_at else contiguous_strides(shape)
                span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
                elements = max(span + operand.unaligned, SMALL_BYTES + 1 if operand.large else 0)
                tensor = empty(elements, dtype=dtype, device=_META).as_strided(shape, strides, int(operand.unaligned))
            tensor = tensor.transpose(-1, -2) if operand.transposed else tensor
            by_default = self._backward and dtype.is_floating_point and dtype.itemsize > 1
            needs_grad = by_default if operand.grad is None else operand.grad
            return tensor.detach().requires_grad_() if needs_grad else tensor

        return make
