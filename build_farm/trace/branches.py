"""The points at which host code would learn something that a trace cannot know, and the paths through them."""

import os
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

_LIBRARIES = ("torch", "triton", "flydsl", "build_farm", "contextlib", "functools")


class TraceError(Exception):
    """The trace would be wrong, or cannot go on."""

    def __init__(self, cause: str, remedy: str, example: str = "") -> None:
        """Errors are grouped by `cause`, so what differs from point to point goes into `example`."""
        super().__init__(cause)
        self.remedy = remedy
        self.example = example


def _is_user_code(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def user_frame() -> FrameType:
    """Return the innermost frame of the user's code."""
    frame = sys._getframe(1)
    while not _is_user_code(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def raised_at(error: BaseException) -> str | None:
    """Return the innermost line of the user's code in an error's traceback."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_user_code(frame)]
    return _place(*frames[-1]) if frames else None


def _place(frame: FrameType, line: int) -> str:
    relative = os.path.relpath(file := frame.f_code.co_filename)
    return f"{file if relative.startswith('..') else relative}:{line}"


class Branches:
    """Gives each run of a call another combination of answers. Within a run, a place keeps its answer."""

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
        frame = user_frame()
        self.refusal = TraceError(f"{_place(frame, frame.f_lineno)} {what}", remedy)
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


# One per process, like the patches to torch.
BRANCHES = Branches()
