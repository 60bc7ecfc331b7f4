"""Calls host code over shapes, and gathers the launches that the toolchains intercept."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

from build_farm.model.errors import NotImportableError
from build_farm.model.manifest import CallEntry, Row
from build_farm.model.shapes import Box
from build_farm.model.targets import Target
from build_farm.model.variants import Kernel, Specialization, Tuner
from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu import emulation
from build_farm.trace.gpu.products import Gpu
from build_farm.trace.results import Trace, TracedVariant, TraceFailure

# A worker reports after this long, so that a slow function never looks like a hung one.
_REPORT_SECONDS = 10

T = TypeVar("T")


@dataclass(eq=False)
class Launched:
    """A variant that host code launched. A toolchain adds what it needs in order to compile it."""

    kernel: Kernel
    specialization: Specialization
    symbols: tuple[str, ...] = field(default=(), kw_only=True)
    pre_hook: bool = field(default=False, kw_only=True)
    fallbacks: tuple[Specialization, ...] = field(default=(), kw_only=True)
    # What its identity could not capture.
    gaps: tuple[str, ...] = field(default=(), kw_only=True)
    tuner: Tuner | None = field(default=None, kw_only=True)

    @cached_property
    def key(self) -> tuple[str, str]:
        return self.kernel.source, self.specialization.key


class FoundError(BaseException):
    """Ends a replay. It is not an Exception, so that host code lets it pass."""


class CompilerSettings(Protocol):
    def current(self) -> object:
        """The same object for as long as the settings are the same."""

    def saved(self) -> Callable[[], None]:
        """Return a function that restores the present settings."""


class _Tuning(threading.local):
    launches: list[Launched] | None = None


class Tracer:
    def __init__(self, target: Target, import_object: Callable[[str], Any], native_ops: Sequence[str]) -> None:
        self.target = target
        self.gpu = Gpu(target)
        self._native_ops = native_ops
        self._import_object = import_object
        # For some types of tensor, a faster way than `data_ptr()` to an address of the same alignment.
        self.addresses: Mapping[type, Callable[[Any], int]] = {}
        # Takes an argument of a kernel, and a function that says whether the kernel writes to it.
        self.passed: Callable[[Any, Callable[[], bool]], None] = lambda value, writes: None
        self.launches = 0
        self.last: Launched | None = None
        self._noted: set[Launched] = set()
        self.compiler_settings: list[CompilerSettings] = []
        # The variant that a replay looks for. Its toolchain stops the host function at that launch.
        self.until: tuple[str, str] | None = None
        # Those of the entry that is being traced.
        self.function: object = None
        self.fallbacks: tuple[Row, ...] = ()
        self.dynamic: frozenset[str] = frozenset()
        # The current point's launches. An autotuned one is a group of alternatives.
        self.groups: list[tuple[Launched, ...]] = []
        self._tuning = _Tuning()
        self._saved_at: object = None
        self._restores: list[Callable[[], None]] = []

    def emulate_torch(self) -> None:
        """Make torch, which has just been imported, answer for the target."""
        emulation.emulate_torch(self.gpu, self._native_ops)
        from build_farm.trace.gpu.operators import known_values, tensors

        self.addresses, self.passed = tensors.TRUE_ADDRESSES, known_values.doubt

    def replay(self, entry: CallEntry, point: int, key: tuple[str, str]) -> None:
        """Call the host function at one point, and stop it at the launch that has this key."""
        self.trace(entry, range(point, point + 1), until=key)

    def calling(self, call: Callable[[], T]) -> Iterator[T]:
        """Make one call of host code. If it leaves a compiler setting changed, make it again, as a program would.

        The settings are then restored, so that what a point launches does not depend on the points before it.
        """
        before = [(settings, settings.current()) for settings in self.compiler_settings]
        modules = len(sys.modules)
        if before != self._saved_at:
            self._saved_at, self._restores = before, [settings.saved() for settings in self.compiler_settings]
        try:
            yield call()
            if any(settings.current() is not old for settings, old in before):
                yield call()
        finally:
            # A module that the call has imported would not set them again.
            if len(sys.modules) == modules and any(settings.current() is not old for settings, old in before):
                for restore in self._restores:
                    restore()

    def note(self, launched: Launched) -> None:
        self.launches += 1
        BRANCHES.stalls.activity += 1
        self.last = launched
        if launched not in self._noted:
            self._noted.add(launched)
            BRANCHES.loops.progressed()
        if self._tuning.launches is None:
            self.add_group((launched,))
        else:
            self._tuning.launches.append(launched)

    def add_group(self, group: tuple[Launched, ...]) -> None:
        self.groups.append(group)

    @contextmanager
    def alternatives(self) -> Iterator[None]:
        """The launches that this thread makes inside are alternatives, of which a program needs only one."""
        if self._tuning.launches is not None:
            yield
            return
        launches: list[Launched] = []
        self._tuning.launches = launches
        try:
            yield
        finally:
            self._tuning.launches = None
        if launches:
            self.add_group(tuple(dict.fromkeys(launches)))

    def trace(self, entry: CallEntry, numbers: range, until: tuple[str, str] | None = None) -> Trace:
        from build_farm.trace.host_calls import call_over

        variants: dict[Launched, TracedVariant] = {}
        groups: set[tuple[Launched, ...]] = set()
        failures: dict[str, TraceFailure] = {}
        deadline, stop = time.monotonic() + _REPORT_SECONDS, numbers.start
        self.groups, self.until, self.fallbacks = [], until, entry.fallbacks
        # A replay looks for a launch as it was made.
        self.dynamic = frozenset(() if until else (setting.value for setting in entry.dynamic))
        BRANCHES.reset()
        self.gpu.is_initialized = True
        try:
            self.function = function = self._import_object(entry.kernel)
            for number, row, point, errors in call_over(
                function, entry.call, self.target, numbers, self, self._import_object
            ):
                groups.update(self.groups)
                for item in dict.fromkeys(item for group in self.groups for item in group):
                    if item not in variants:
                        what = (item.kernel, item.symbols, item.specialization, number)
                        variants[item] = TracedVariant(
                            *what, {}, item.pre_hook, item.fallbacks, item.gaps, len(variants), item.tuner
                        )
                    _box(variants[item].boxes, row).add(point)
                for cause, error in {str(error): error for error in errors}.items():
                    if cause not in failures:
                        log = "".join(traceback.format_exception(error.__cause__ or error))
                        failures[cause] = TraceFailure(cause, error.example, error.remedy, {}, log)
                    _box(failures[cause].boxes, row).add(point)
                self.groups, stop = [], number + 1
                if time.monotonic() > deadline:
                    break
        except FoundError:
            pass
        except NotImportableError as error:
            return Trace(numbers.stop, failures=[TraceFailure(str(error), "", error.remedy, {}, error.log)])
        finally:
            self.until = None
        place = {item: at for at, item in enumerate(variants)}
        numbered = [tuple(place[item] for item in group) for group in groups]
        return Trace(stop, list(variants.values()), numbered, list(failures.values()), limits=sorted(BRANCHES.limits))


def _box(boxes: dict[int, Box], row: int) -> Box:
    return boxes.get(row) or boxes.setdefault(row, Box())
