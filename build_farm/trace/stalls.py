"""Finds a loop that spins after it has read a guess, as a scheduler does when it is told that no token was sampled."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from build_farm.trace.loops import open_loop

# The CPU time for which such a loop may turn with no launch and no read.
STALL_SECONDS = 20.0
_SAMPLES = 40


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class StallWatch:
    """Samples, from a thread of its own, the thread that read the latest guess."""

    def __init__(self, report: Callable[[FrameType, int], None]) -> None:
        self._report = report
        self._process = 0
        self.activity = 0
        # The reader, and the line at which each of its calls then was. Holding the frames would keep their tensors.
        self._read: tuple[int, dict[tuple[int, CodeType], int]] = 0, {}

    def note_guess(self, frame: FrameType) -> None:
        self.activity += 1
        self._read = threading.get_ident(), {(id(call), call.f_code): call.f_lineno for call in _stack(frame)}
        if self._process != os.getpid():
            self._process = os.getpid()
            threading.Thread(target=self._watch, name="build-farm stall watch", daemon=True).start()

    def _watch(self) -> None:
        activity, since, callee = -1, 0.0, None
        while True:
            time.sleep(STALL_SECONDS / _SAMPLES)
            before, callee = callee, None
            if activity == self.activity and (loop := self._loop()):
                frame, line, callee = loop
                # The same callee twice is one long turn, which may be honest work.
                if callee is None or callee is not before:
                    if time.process_time() - since < STALL_SECONDS:
                        continue
                    self._report(frame, line)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(self._read[0]), ctypes.py_object(_LoopStopped)
                    )
                    self._read = 0, {}
            activity, since = self.activity, time.process_time()

    def _loop(self) -> tuple[FrameType, int, FrameType | None] | None:
        """The innermost open-ended loop that the reader has been in since the read, and the call that it is making."""
        (thread, lines), callee = self._read, None
        for frame in _stack(sys._current_frames().get(thread)):
            code = frame.f_code
            if then := lines.get((id(frame), code)):
                line = open_loop(code.co_filename, code.co_firstlineno, frame.f_lineno or 0)
                if line and line == open_loop(code.co_filename, code.co_firstlineno, then):
                    return frame, line, callee
            callee = frame
        return None


class _LoopStopped(SystemExit):
    def __init__(self) -> None:
        super().__init__("build-farm: stopped a loop that does not end on guessed values")
