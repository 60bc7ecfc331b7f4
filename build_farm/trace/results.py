"""What a trace returns. This module imports no torch."""

from msgspec import Struct

from build_farm.model.results import Limit
from build_farm.model.shapes import Box
from build_farm.model.variants import Kernel, Specialization, Tuner


class TracedVariant(Struct):
    """A variant that host code launched, with the points that did, by their row of `shapes`."""

    kernel: Kernel
    symbols: tuple[str, ...]
    specialization: Specialization
    point: int
    boxes: dict[int, Box]
    pre_hook: bool = False
    fallbacks: tuple[Specialization, ...] = ()
    gaps: tuple[str, ...] = ()
    # Sorts the variants that have the same `point` in the order of their launches.
    order: int = 0
    tuner: Tuner | None = None


class TraceFailure(Struct):
    cause: str
    # What was said at one of the points.
    example: str
    remedy: str
    boxes: dict[int, Box]
    # The traceback at that point, or what the process printed.
    log: str = ""


class Trace(Struct):
    """What a range of points launched. `stop` is the first point that was not called."""

    stop: int
    variants: list[TracedVariant] = []
    # Each launch, as the indexes of the variants that can serve it.
    groups: list[tuple[int, ...]] = []
    failures: list[TraceFailure] = []
    # The state of each file that it depends on; None if it depends on more than files.
    inputs: dict[str, str] | None = None
    limits: list[Limit] = []
