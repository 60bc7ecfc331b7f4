"""The points at which host code would learn something that a trace cannot know, and the paths through them."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

from build_farm.model.results import Limit
from build_farm.trace.loops import LoopWatch
from build_farm.trace.stalls import StallWatch

_LIBRARIES = (
    *("torch", "triton", "flydsl", "build_farm"),
    *("contextlib", "functools", "ctypes", "subprocess", "importlib", "_frozen_importlib", "os"),
)


class TraceError(Exception):
    """The trace would be wrong, or cannot go on."""

    def __init__(self, cause: str, remedy: str, example: str = "") -> None:
        """Errors are grouped by `cause`, so what differs from point to point goes into `example`."""
        super().__init__(cause)
        self.remedy = remedy
        self.example = example


class RefusalError(TraceError):
    """Host code does something that the virtual GPU cannot follow."""

    def __init__(self, limit: Limit, remedy: str) -> None:
        super().__init__(str(limit), remedy)
        self.limit = limit


def _is_user_code(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def user_frame() -> FrameType:
    """Return the innermost frame of the user's code."""
    frame = sys._getframe(1)
    while not _is_user_code(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def call_site() -> str:
    frame = user_frame()
    return _place(frame, frame.f_lineno)


def raised_at(error: BaseException) -> str | None:
    """Return the innermost line of the user's code in an error's traceback."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_user_code(frame)]
    return _place(*frames[-1]) if frames else None


def _place(frame: FrameType, line: int) -> str:
    relative = os.path.relpath(file := frame.f_code.co_filename)
    return f"{file if relative.startswith('..') else relative}:{line}"


def _stopped_loop(frame: FrameType, line: int) -> Limit:
    return Limit(_place(frame, line), "is a loop that does not end on guessed values, and was stopped")


class Branches:
    """Gives each run of a call another combination of answers. Within a run, a place keeps its answer."""

    def __init__(self) -> None:
        # Kept here as well as raised, because host code may swallow an exception and carry on wrongly.
        self.refusal: RefusalError | None = None
        self.limits: set[Limit] = set()
        # A whole program takes one path, and goes on wherever it can. `report` then takes each limit as it is met.
        self.is_program = False
        self.report: Callable[[Limit], None] = lambda limit: None
        self.loops = LoopWatch()
        self.stalls = StallWatch(lambda frame, line: self.report(_stopped_loop(frame, line)))
        self._is_calling = False
        self._path: list[list[int]] = []
        self._answers: dict[object, Any] = {}

    def choose(self, place: object, options: Sequence[Any]) -> Any:
        if self.is_program:
            if len(options) > 1:
                self.warn("reads an autotuner's winner, and gets its first config")
            return options[0]
        if place not in self._answers:
            depth = len(self._answers)
            if depth == len(self._path):
                self._path.append([0, len(options)])
            self._answers[place] = options[self._path[depth][0] % len(options)]
        return self._answers[place]

    def refuse(self, what: str, remedy: str) -> NoReturn:
        if self.is_program:
            self.warn(f"{what}, and gets an error")
            raise TraceError(f"{call_site()} {what}: {remedy}", remedy)
        if not self._is_calling:  # A module that is being imported may catch the error.
            self.warn(f"{what}, and gets an error")
        self.refusal = RefusalError(Limit(call_site(), what), remedy)
        raise self.refusal

    def warn(self, what: str) -> None:
        """List a limit on coverage at the line that is running."""
        if (limit := Limit(call_site(), what)) not in self.limits:
            self.limits.add(limit)
            self.report(limit)

    def guess(self) -> None:
        """Note that host code reads a guess at a tensor's values, and stop a loop that such reads keep going."""
        self.warn("reads values that only a real GPU would give, and gets a guess")
        if self.is_program:  # A `call` entry has a timeout.
            self.stalls.note_guess(user_frame())
        if loop := self.loops.endless(user_frame()):
            limit = _stopped_loop(*loop)
            if not self.is_program:
                self.refusal = RefusalError(limit, "list the values that end it under `data`")
                raise self.refusal
            self.report(limit)
            raise SystemExit(f"build-farm: {limit}")  # So that `except Exception` lets it pass.

    def reset(self) -> None:
        """Start the calls of an entry whose module has been imported."""
        self._path, self._answers, self.refusal, self._is_calling = [], {}, None, True

    def advance(self) -> bool:
        """End a call. True if another path is left to take."""
        del self._path[len(self._answers) :]
        self._answers, self.refusal = {}, None
        while self._path and self._path[-1][0] + 1 == self._path[-1][1]:
            self._path.pop()
        if self._path:
            self._path[-1][0] += 1
        return bool(self._path)


# One per process, like the patches to torch.
BRANCHES = Branches()
