"""Calling host code over shapes, and gathering the launches that the toolchains catch in it."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from build_farm.model.errors import NotImportableError
from build_farm.model.manifest import CallEntry, Row
from build_farm.model.shapes import Box
from build_farm.model.targets import Target
from build_farm.model.variants import Kernel, Specialization
from build_farm.toolchains.common.imports import import_object
from build_farm.trace.branches import CHOICES
from build_farm.trace.results import Trace, TracedVariant, TraceFailure

# A worker reports after this long, so that a slow function never looks like a hung one.
_REPORT_SECONDS = 10


@dataclass(eq=False)
class Launched:
    """A variant that host code launched. A toolchain adds what it needs in order to compile it."""

    kernel: Kernel
    specialization: Specialization
    symbols: tuple[str, ...] = field(default=(), kw_only=True)
    pre_hook: bool = field(default=False, kw_only=True)
    fallbacks: tuple[Specialization, ...] = field(default=(), kw_only=True)

    @cached_property
    def key(self) -> tuple[str, str]:
        return self.kernel.source, self.specialization.key


class FoundError(BaseException):
    """Ends a replay. It is no Exception, so that host code lets it pass."""


class Tracer:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches = 0
        # The variant that a replay looks for. Its toolchain stops the host function at that launch.
        self.until: tuple[str, str] | None = None
        # Those of the entry that is being traced.
        self.function: object = None
        self.fallbacks: tuple[Row, ...] = ()
        # The current point's launches. An autotuned one is a group of alternatives.
        self.groups: list[tuple[Launched, ...]] = []

    def note(self, launched: Launched) -> None:
        self.launches += 1
        self.groups.append((launched,))

    def join(self, first: int) -> None:
        """The launches from this one on are alternatives, of which a program needs only one."""
        self.groups[first:] = [tuple(dict.fromkeys(item for group in self.groups[first:] for item in group))]

    def trace(self, entry: CallEntry, numbers: range, until: tuple[str, str] | None = None) -> Trace:
        from build_farm.trace.host_calls import call_over

        caught: dict[Launched, TracedVariant] = {}
        groups: set[tuple[Launched, ...]] = set()
        failures: dict[str, TraceFailure] = {}
        deadline, stop = time.monotonic() + _REPORT_SECONDS, numbers.start
        self.groups, self.until, self.fallbacks = [], until, entry.fallbacks
        CHOICES.reset()
        try:
            self.function = function = import_object(entry.kernel)
            for number, row, point, errors in call_over(
                function, entry.call, self.target, numbers, self, import_object
            ):
                groups.update(self.groups)
                for item in {item for group in self.groups for item in group}:
                    if item not in caught:
                        caught[item] = TracedVariant(
                            item.kernel, item.symbols, item.specialization, number, {}, item.pre_hook, item.fallbacks
                        )
                    _box(caught[item].boxes, row).add(point)
                for cause, error in {str(error).partition("\n")[0]: error for error in errors}.items():
                    example = str(error).partition("\n")[2]
                    _box(failures.setdefault(cause, TraceFailure(cause, example, error.remedy, {})).boxes, row).add(
                        point
                    )
                self.groups, stop = [], number + 1
                if time.monotonic() > deadline:
                    break
        except FoundError:
            pass
        except NotImportableError as error:
            return Trace(numbers.stop, failures=[TraceFailure(str(error), "", error.remedy, {})])
        finally:
            self.until = None
        place = {item: at for at, item in enumerate(caught)}
        numbered = [tuple(place[item] for item in group) for group in groups]
        return Trace(stop, list(caught.values()), numbered, list(failures.values()))


def _box(boxes: dict[int, Box], row: int) -> Box:
    return boxes.get(row) or boxes.setdefault(row, Box())
