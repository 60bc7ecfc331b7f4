"""The points at which host code would learn something that a trace cannot know, and the paths through them."""

import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

_NOT_USERS = ("torch", "triton", "flydsl", "build_farm", "contextlib", "functools")


class TraceError(Exception):
    """The trace cannot be right."""

    def __init__(self, cause: str, remedy: str, example: str = "") -> None:
        """Errors are grouped by `cause`, so what differs from point to point goes into `example`."""
        super().__init__(cause)
        self.remedy = remedy
        self.example = example


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_USERS


def users_frame() -> FrameType:
    frame = sys._getframe(1)
    while not is_users(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def shown_place(file: str, line: int) -> str:
    relative = os.path.relpath(file)
    return f"{file if relative.startswith('..') else relative}:{line}"


class Choices:
    """One call is made once for each combination of answers. A place gives the same answer throughout a call."""

    def __init__(self) -> None:
        # Kept here as well as raised, because host code may swallow an exception and carry on wrongly.
        self.refusal: TraceError | None = None
        self._path: list[list[int]] = []
        self._answers: dict[object, Any] = {}

    def choose(self, place: object, options: Sequence[Any]) -> Any:
        if place not in self._answers:
            depth = len(self._answers)
            if depth == len(self._path):
                self._path.append([0, len(options)])
            self._answers[place] = options[self._path[depth][0] % len(options)]
        return self._answers[place]

    def refuse(self, what: str, remedy: str) -> NoReturn:
        frame = users_frame()
        self.refusal = TraceError(f"{shown_place(frame.f_code.co_filename, frame.f_lineno)} {what}", remedy)
        raise self.refusal

    def reset(self) -> None:
        self._path, self._answers, self.refusal = [], {}, None

    def advance(self) -> bool:
        """End a call. True if another path is left to take."""
        del self._path[len(self._answers) :]
        self._answers, self.refusal = {}, None
        while self._path and self._path[-1][0] + 1 == self._path[-1][1]:
            self._path.pop()
        if self._path:
            self._path[-1][0] += 1
        return bool(self._path)


# One for the process, like the torch that it guards.
CHOICES = Choices()
