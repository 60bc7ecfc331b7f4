"""Finds a loop that waits for a value that no kernel will write."""

import ast
import functools
import linecache
from types import CodeType, FrameType

# The guessed reads that one call of a function may make in an open-ended loop, with no new variant in between.
MOST_READS = 10_000
# The read is often in a helper that the loop calls.
_DEPTH = 6
_ENDLESS_ITERATORS = ("count", "cycle", "repeat", "iter")


class LoopWatch:
    def __init__(self) -> None:
        # For each function that has such a loop: its latest call, and that call's reads.
        self._reads: dict[CodeType, tuple[FrameType, int]] = {}

    def progressed(self) -> None:
        self._reads.clear()

    def endless(self, frame: FrameType | None) -> tuple[FrameType, int] | None:
        """Count a read in this frame. Return the frame and the line of a loop that has made too many."""
        for _ in range(_DEPTH):
            if frame is None:
                break
            if line := open_loop(frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lineno):
                latest, reads = self._reads.get(frame.f_code, (frame, 0))
                self._reads[frame.f_code] = frame, (reads + 1 if latest is frame else 1)
                if latest is frame and reads >= MOST_READS:
                    return frame, line
            frame = frame.f_back
        return None


@functools.cache
def open_loop(file: str, function: int, line: int) -> int:
    """The first line of the innermost loop around `line` that has no fixed length, or 0."""
    return max((first for first, last in _open_loops(file) if function <= first <= line <= last), default=0)


@functools.cache
def _open_loops(file: str) -> list[tuple[int, int]]:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    loops = (node for node in nodes if isinstance(node, ast.While | ast.For))
    return [(loop.lineno, loop.end_lineno or 0) for loop in loops if isinstance(loop, ast.While) or _is_endless(loop)]


def _is_endless(loop: ast.For) -> bool:
    return isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func).rpartition(".")[2] in _ENDLESS_ITERATORS
