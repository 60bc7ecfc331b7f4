"""Checks a call's tensors against an op's contract. Nothing here touches a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

from build_farm.model.errors import ArgumentError, listing
from build_farm.model.ops import Choices, Contract, contiguous_strides, element_on, size_given_by
from build_farm.model.shapes import Shape
from build_farm.model.shapes.expressions import parse_formula
from build_farm.model.values import element_of

# The tensors that a call gives, by name. Each has torch's `shape`, `stride()` and `dtype`.
Given = Mapping[str, Any]


def evaluated(texts: Sequence[str], variables: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(parse_formula(text)[0](variables) for text in texts)


def infer_sizes(contract: Contract, given: Given) -> dict[str, Any]:
    """Infer sizes from the inputs' extents. No extents are compared, so they may be symbolic."""
    sizes: dict[str, Any] = {}
    for name, tensor in given.items():
        declared = contract.tensors[name]
        if len(tensor.shape) != len(declared.shape):
            raise ArgumentError(
                f"`{name}` has the shape {list(tensor.shape)}, and must be [{', '.join(declared.shape)}]"
            )
        for text, extent in zip(declared.shape, tensor.shape, strict=True):
            if (size := size_given_by(text)) and not (declared.written or declared.optional):
                sizes.setdefault(size[0], extent * size[1])
    return sizes


def checked_sizes(contract: Contract, given: Given) -> dict[str, int]:
    """Check the sizes, and each tensor's shape and layout, against the contract. Returns every size."""
    sizes = infer_sizes(contract, given)
    for name, tensor in given.items():
        for text, extent, stride in zip(contract.tensors[name].strides, tensor.shape, tensor.stride(), strict=False):
            if text.isidentifier() and extent > 1 and all(tensor.shape):
                sizes.setdefault(text, stride)
    sizes = _accepted(contract, sizes)
    for name, tensor in given.items():
        declared, shape = contract.tensors[name], tuple(tensor.shape)
        if shape != (expected := evaluated(declared.shape, sizes)):
            wanted = f"[{', '.join(declared.shape)}], which is {list(expected)}"
            raise ArgumentError(f"`{name}` has the shape {list(shape)}, and must be {wanted}")
        strides = evaluated(declared.strides, sizes) or contiguous_strides(shape)
        # Nothing is ever read through the stride of an extent of 1, or of an empty tensor.
        if all(shape) and any(n > 1 and a != b for n, a, b in zip(shape, tensor.stride(), strides, strict=True)):
            wanted = f"have the strides {list(strides)}" if declared.strides else "be contiguous"
            raise ArgumentError(
                f"`{name}` of shape {list(shape)} has the strides {list(tensor.stride())}, and must {wanted}"
            )
    return sizes


def _accepted(contract: Contract, sizes: dict[str, int]) -> dict[str, int]:
    def outside(shape: Shape) -> list[str]:
        return [name for name, size in sizes.items() if size not in shape[name]]

    nearest = min(contract.covers, key=lambda shape: len(outside(shape)))
    if wrong := outside(nearest):
        raise ArgumentError("; ".join(f"{n} is {sizes[n]}, and must be {nearest[n].shown()}" for n in wrong))
    # A stride that is never used takes any accepted value.
    return {name: values.ranges[0][0] for name, values in nearest.items()} | sizes


def checked_choices(contract: Contract, given: Given, dtype: object, target: str | None) -> Choices:
    """Check the dtypes, and return the call's choices.

    `dtype` is that of the first output, if the caller names it. With no `target`, any target's `fp8` is accepted.
    """
    choices = Choices()
    claims = [(f"`{name}`", name, tensor.dtype) for name, tensor in given.items()]
    if dtype is not None:
        claims.append(("`dtype`", contract.outputs[0], dtype))
    for what, name, claimed in claims:
        variable = contract.tensors[name].dtype
        allowed = [str(choices[variable])] if variable in choices else contract.dtypes_of(contract.tensors[name])
        element = element_of(claimed) or ""
        fitting = [it for it in allowed if element_on(it, target or "") == element]
        fitting += ["fp8"] if target is None and "fp8" in allowed and element.startswith("fp8") else []
        if not fitting:
            wanted = listing((element_on(it, target or "") for it in allowed), separator=" or ")
            why = f", as the other tensors of {variable} are" if variable in choices else ""
            raise ArgumentError(f"{what} is {claimed}, and must be {wanted}{why}")
        if variable in contract.dtypes:
            choices[variable] = fitting[0]
    for name, tensor in contract.tensors.items():
        if tensor.optional:
            choices[name] = name in given
        elif tensor.dtype in contract.dtypes:
            choices.setdefault(tensor.dtype, contract.dtypes[tensor.dtype][0])
    return choices
