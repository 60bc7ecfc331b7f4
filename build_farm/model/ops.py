"""An op on one target: the contract of a kernel that is called by shape, and how a call is dispatched."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.shapes import Shape
from build_farm.model.values import Config

# What calls of one shape may differ in: the dtype of each dtype variable, and whether each optional tensor is given.
Choices: TypeAlias = dict[str, str | bool]

_FNUZ_TARGETS = ("gfx90a", "gfx940", "gfx941", "gfx942")


class Tensor(Struct, frozen=True, omit_defaults=True):
    """A tensor argument. `dtype` may be a variable. Extents and strides are expressions; no strides is contiguous."""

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
    """The variant that serves the calls of a bucket with these choices, constants and size class."""

    choices: Choices
    # The row's name, and the values of the row and the literal constants that expressions read.
    row: str
    config: Config
    # The values of the op's `constants`.
    constants: Config
    # On AMD, some tensor spans 2 GiB or more.
    large: bool
    # An index into the shard's variants, or, while planning, into the entries that the op expands to.
    variant: int


class Bucket(Struct, frozen=True):
    # The least and the greatest value of some sizes; None is unbounded.
    bounds: dict[str, tuple[int, int | None]]
    cases: tuple[Case, ...]


class Op(Struct, frozen=True, omit_defaults=True):
    """The part of an op that one kernel serves. Each part has all the buckets, with only its own cases."""

    name: str
    contract: Contract
    # For each run-time parameter of the kernel: an argument's name, or an expression.
    passed: dict[str, str]
    # Each constexpr or option that is an expression, in the order in which they are evaluated.
    constants: tuple[tuple[str, str], ...]
    grid: tuple[str, ...]
    # A call takes the first bucket that holds its sizes.
    buckets: tuple[Bucket, ...]
    # Where the table chooses between kernels: this one's name among them, and how many there are on the target.
    label: str = ""
    parts: int = 1

    @property
    def key(self) -> str:
        """What it is stored under in its shard."""
        return f"{self.name}/{self.label}" if self.label else self.name

    def with_variants(self, places: Sequence[Sequence[int]]) -> "Op":
        """Set the variant of each case. `places` has an index for each case of each bucket."""
        buckets = (
            replace(bucket, cases=tuple(replace(case, variant=at) for case, at in zip(bucket.cases, row, strict=True)))
            for bucket, row in zip(self.buckets, places, strict=True)
        )
        return replace(self, buckets=tuple(buckets))


def element_on(dtype: str, target: str) -> str:
    """Resolve `fp8` to the target's 8-bit float."""
    if dtype != "fp8":
        return dtype
    return "fp8e4b8" if target in _FNUZ_TARGETS else "fp8e4nv"


def variables_of(contract: Contract, choices: Choices, target: str) -> Config:
    """The values of dtype variables and optional tensors in expressions."""
    dtypes = {name: {"dtype": element_on(it, target)} for name, it in choices.items() if isinstance(it, str)}
    return dict.fromkeys(contract.dtypes) | choices | dtypes


def size_given_by(extent: str) -> tuple[str, int] | None:
    """For an extent `K` or `K // 2`, the name of the size, and the factor by which the extent gives it."""
    name, _, divisor = (part.strip() for part in extent.partition("//"))
    if name.isidentifier() and (not divisor or (divisor.isdecimal() and int(divisor))):
        return name, int(divisor or 1)
    return None


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last. No strides is contiguous."""
    if not strides or not all(shape):
        return math.prod(shape)
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


def choice_words(choices: Choices) -> dict[str, str]:
    return {name: it if isinstance(it, str) else "given" if it else "absent" for name, it in choices.items()}


def show_choices(choices: Choices) -> str:
    return " ".join(f"{name}={word}" for name, word in choice_words(choices).items())
