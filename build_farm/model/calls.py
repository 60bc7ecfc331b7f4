"""What a `call` entry passes to its host function. A release stores this, so it is apart from the manifest."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from build_farm.model.shapes import Shape


class TensorOperand(Struct, frozen=True, tag=True):
    """A tensor argument. `dtype` may be a shape variable. `shape` and `strides` are formulas that give tuples."""

    dtype: str
    shape: str
    strides: str | None = None
    transposed: bool = False
    unaligned: bool = False
    large: bool = False
    # None leaves it to `backward`.
    grad: bool | None = None


class Operand(Struct, frozen=True, tag=True):
    kind: Literal["literal", "formula", "dtype", "ref"]
    value: Any


class Collection(Struct, frozen=True, tag=True):
    kind: Literal["tuple", "list", "dict"]
    items: "dict[str, TensorOperand | Operand | Collection]"


AnyOperand: TypeAlias = TensorOperand | Operand | Collection


class Call(Struct, frozen=True):
    """The calls to trace. Each argument is a list of alternatives, and every combination is called at every point."""

    positional: tuple[tuple[AnyOperand, ...], ...]
    named: dict[str, tuple[AnyOperand, ...]]
    shapes: tuple[Shape, ...]
    backward: bool
    # The values to try where host code reads a tensor, by `file.py:LINE`, `file.py`, function name, or `*`.
    data: dict[str, tuple[Operand, ...]]


# A native module, an op by its name, or an op with its schema.
NATIVE_OP = r"\w+(\.\w+)*|\w+::\w+(\(.*\) *-> *.+| *= *(true|false|null|empty_like|-?(0|[1-9][0-9]{0,18})))?"
NATIVE_OP_FORMS = (
    "write `package.module`, `namespace::op`, `namespace::op = true`, or `namespace::op(Tensor x) -> Tensor`"
)
