"""Ending a request that makes no progress. A socket's timeout cannot, since every byte that drips in restarts it."""

import io
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from build_farm.model.errors import StoreError

T = TypeVar("T")

# A request must move a chunk in this time. It is longer than the sockets' timeout, after which a request is retried.
CHUNK_BYTES = 64 * 2**10
STALL_SECONDS = 40.0


class _Request(threading.Thread, Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._work = work
        self.outcome: list[T] = []
        self.error: BaseException | None = None
        self.progressed: float | None = None
        self.is_abandoned = False

    def run(self) -> None:
        try:
            self.outcome.append(self._work())
        except BaseException as error:
            self.error = error

    def seconds_left(self) -> float:
        return STALL_SECONDS - (0 if self.progressed is None else time.monotonic() - self.progressed)


def watched(work: Callable[[], T], verb: str, what: str) -> T:
    """Return `work()`, or raise a StoreError once it stops calling `note_progress`. Its first call starts the clock."""
    request = _Request(work)
    request.start()
    try:
        while request.is_alive():
            if (seconds := request.seconds_left()) <= 0:
                raise StoreError(
                    f"cannot {verb} {what}: the server is too slow, with under {CHUNK_BYTES // 2**10} KiB in "
                    f"{STALL_SECONDS:g} seconds. Check the server and the network, and try again."
                )
            request.join(seconds)
    finally:
        request.is_abandoned = True
    if request.error:
        raise request.error
    return request.outcome[0]


def note_progress(**_: object) -> None:
    """Restart the clock of this thread's request, or end the request if nobody waits for it any more."""
    if isinstance(request := threading.current_thread(), _Request):
        if request.is_abandoned:
            raise StoreError("the request was abandoned.")
        request.progressed = time.monotonic()


class Upload(io.BytesIO):
    """A request's body. Each read of it is progress."""

    def read(self, size: int | None = -1) -> bytes:
        note_progress()
        return super().read(size)
