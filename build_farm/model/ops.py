"""An op on one target: the contract of a kernel that is called by shape, and how a call is dispatched."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.shapes import Shape
from build_farm.model.values import Config

# All that sets calls of one shape apart: the dtype of each dtype variable, and whether each optional tensor is given.
Choices: TypeAlias = dict[str, str | bool]

_FNUZ_TARGETS = ("gfx90a", "gfx940", "gfx941", "gfx942")


class Tensor(Struct, frozen=True, omit_defaults=True):
    """`dtype` is an element type or a dtype variable. Extents and strides are expressions; no strides is contiguous."""

    dtype: str
    shape: tuple[str, ...]
    strides: tuple[str, ...] = ()
    written: bool = False
    optional: bool = False
    unaligned: bool = False


class Contract(Struct, frozen=True):
    """What a call may pass. It is the same on every target."""

    # Every argument, in the order written. Those that are not among `tensors` are fp32 scalars.
    arguments: tuple[str, ...]
    tensors: dict[str, Tensor]
    dtypes: dict[str, tuple[str, ...]]
    # A call's sizes lie in one of these shapes.
    covers: tuple[Shape, ...]

    @property
    def shapes(self) -> tuple[dict[str, tuple[tuple[int, int, int], ...]], ...]:
        """`covers` in its public form: each size as the start, stop and step of its ranges."""
        return tuple({name: values.ranges for name, values in shape.items()} for shape in self.covers)

    @property
    def inputs(self) -> list[str]:
        """The arguments that are not written, as a call takes them: the optional ones last."""
        names = (name for name in self.arguments if name not in self.outputs)
        return sorted(names, key=lambda name: name in self.tensors and self.tensors[name].optional)

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.arguments if name in self.tensors and self.tensors[name].written]

    def dtypes_of(self, tensor: Tensor) -> tuple[str, ...]:
        return self.dtypes.get(tensor.dtype, (tensor.dtype,))


class Case(Struct, frozen=True, omit_defaults=True):
    """The variant for the calls of a bucket that agree on all else here."""

    choices: Choices
    # The table's row, by name, and those of its values and of the literal constants that an expression reads.
    row: str
    config: Config
    # What the op's `constants` come to.
    constants: Config
    # On AMD, some tensor spans 2 GiB or more.
    large: bool
    # In a shard, a place among its variants. Before that, a place among the entries that the op expands to.
    variant: int


class Bucket(Struct, frozen=True):
    # The least and the greatest value of some sizes; None is no end.
    bounds: dict[str, tuple[int, int | None]]
    cases: tuple[Case, ...]


class Op(Struct, frozen=True):
    name: str
    contract: Contract
    # For each run-time parameter of the kernel: an argument's name, or an expression.
    passed: dict[str, str]
    # Each constexpr or option that is an expression, in the order in which they are worked out.
    constants: tuple[tuple[str, str], ...]
    grid: tuple[str, ...]
    # The first that holds a call's sizes is taken.
    buckets: tuple[Bucket, ...]

    def with_variants(self, places: Sequence[Sequence[int]]) -> "Op":
        """`places` has a number for each case of each bucket."""
        buckets = (
            replace(bucket, cases=tuple(replace(case, variant=at) for case, at in zip(bucket.cases, own, strict=True)))
            for bucket, own in zip(self.buckets, places, strict=True)
        )
        return replace(self, buckets=tuple(buckets))


def element_on(dtype: str, target: str) -> str:
    """`fp8` is the target's own 8-bit float."""
    if dtype != "fp8":
        return dtype
    return "fp8e4b8" if target in _FNUZ_TARGETS else "fp8e4nv"


def variables_of(contract: Contract, choices: Choices, target: str) -> Config:
    """What an expression reads under the names of dtype variables and optional tensors."""
    dtypes = {name: {"dtype": element_on(it, target)} for name, it in choices.items() if isinstance(it, str)}
    return dict.fromkeys(contract.dtypes) | choices | dtypes


def size_given_by(extent: str) -> tuple[str, int] | None:
    """An extent `K`, or `K // 2`, tells the size K: it is the extent times the number returned."""
    name, _, divisor = (part.strip() for part in extent.partition("//"))
    if name.isidentifier() and (not divisor or (divisor.isdecimal() and int(divisor))):
        return name, int(divisor or 1)
    return None


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """From a tensor's first element to its last. No strides is contiguous."""
    if not strides or not all(shape):
        return math.prod(shape)
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def spelled(choices: Choices) -> dict[str, str]:
    return {name: it if isinstance(it, str) else "given" if it else "absent" for name, it in choices.items()}


def show_choices(choices: Choices) -> str:
    return " ".join(f"{name}={word}" for name, word in spelled(choices).items())
