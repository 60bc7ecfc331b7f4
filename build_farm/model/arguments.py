"""What a variant assumes of each argument."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal, TypeAlias

from msgspec import Struct

from build_farm.model.errors import did_you_mean
from build_farm.model.values import ELEMENTS, Value, element_of, show_value

SMALL_BYTES = 2**31 - 1
ALIGNMENT = 16


class Constant(Struct, frozen=True, tag_field="is", tag="constant"):
    """Compiled in, and not passed at launch."""

    value: Value


class Group(Struct, frozen=True, omit_defaults=True, tag_field="is", tag="tuple"):
    """A tuple argument; `fields` are those of a named tuple."""

    items: "tuple[str | Constant | Group, ...]"
    fields: tuple[str, ...] = ()


# The string is a `Type` in its canonical spelling.
Argument: TypeAlias = str | Constant | Group
Path: TypeAlias = tuple[int, ...]


class Type(Struct, frozen=True):
    """A run-time argument, spelled `i32`, `i32:16`, `*bf16:16:small` or `tensordesc<bf16[64, 64]>`.

    A dynamic constexpr is spelled with the values that it may take, as `i32:0..1023`.
    An opaque one, such as `tensor<bf16[?, ?]>`, means something only to the toolchain that wrote it.
    """

    kind: Literal["integer", "bool", "float", "pointer", "descriptor", "opaque"]
    base: str
    element: str
    aligned: bool = False
    size: Literal["small", "large"] | None = None
    block: tuple[int, ...] = ()
    values: range | None = None

    def __str__(self) -> str:
        if self.values:
            return f"{self.base}:{self.values[0]}..{self.values[-1]}"
        return self.base + (":16" if self.aligned else "") + (f":{self.size}" if self.size else "")


class BadTypeError(ValueError):
    def __init__(self, text: str, why: str, remedy: str) -> None:
        super().__init__(f"`{text}` {why}")
        self.remedy = remedy


@cache
def parse_type(text: str) -> Type:
    text = text.strip()
    if "<" in text and (match := re.fullmatch(r"tensordesc<(\w+)\[(\d+(?:, *\d+){0,4})\](,.+)?>", text)):
        element, block = _element(text, match[1]), tuple(map(int, match[2].split(",")))
        return Type("descriptor", f"tensordesc<{element}{list(block)}{match[3] or ''}>", element, block=block)
    if ".." in text and (match := re.fullmatch(r"i32:(\d{1,10})\.\.(\d{1,10})", text)):
        return Type("integer", "i32", "i32", values=range(int(match[1]), int(match[2]) + 1))
    if re.fullmatch(r"stream|pointer|(tensor|pointer|scalar|object|bytes)<.+>", text):
        return Type("opaque", text, "")
    if text.startswith("tensordesc"):
        raise BadTypeError(text, "is not a supported descriptor type", "write tensordesc<bf16[64, 64]>")

    head, *hints = (part.strip() for part in text.split(":"))
    prefix = "*k" if head.startswith("*k") else "*" if head.startswith("*") else ""
    element = _element(text, head.removeprefix(prefix))
    base = prefix + element
    if prefix:
        if hints not in ([*a, *s] for a in ([], ["16"]) for s in ([], ["small"], ["large"])):
            raise BadTypeError(text, "has an unknown suffix", "a pointer takes `:16`, then `:small` or `:large`")
        size: Literal["small", "large"] | None = "small" if "small" in hints else "large" if "large" in hints else None
        return Type("pointer", base, element, "16" in hints, size)
    if element.startswith("fp8"):
        raise BadTypeError(text, "cannot be passed as a scalar", f"pass an fp32, or a pointer: `*{element}`")
    if element[0] in "iu" and element != "u1":
        if hints not in ([], ["16"]):
            remedy = "an integer takes `:16`, for a multiple of 16; for a fixed value, write just the number"
            raise BadTypeError(text, "has an unknown suffix", remedy)
        return Type("integer", base, element, bool(hints))
    if hints:
        raise BadTypeError(text, "has a suffix, which only integers and pointers take", f"write `{base}`")
    return Type("bool" if element == "u1" else "float", base, element)


def may_be_dynamic(argument: Argument) -> bool:
    return isinstance(argument, Constant) and type(argument.value) is int and 0 <= argument.value < 2**31


def dynamic_type(values: range) -> str:
    return str(Type("integer", "i32", "i32", values=values))


def _element(text: str, name: str) -> str:
    name = {"i1": "u1", "f32": "fp32"}.get(name, name)
    if name in ELEMENTS:
        return name
    raise BadTypeError(text, "is not a type", did_you_mean(element_of(name.lower()) or name, ELEMENTS))


def leaves(arguments: Sequence[Argument], prefix: Path = ()) -> Iterator[tuple[Path, str | Constant]]:
    """Yield every argument that is not a tuple, with the indexes that lead to it."""
    for index, argument in enumerate(arguments):
        if isinstance(argument, Group):
            yield from leaves(argument.items, (*prefix, index))
        else:
            yield (*prefix, index), argument


def show_argument(argument: Argument) -> str:
    if isinstance(argument, Group):
        return f"({', '.join(map(show_argument, argument.items))})"
    return show_value(argument.value) if isinstance(argument, Constant) else argument
