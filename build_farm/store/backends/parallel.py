"""Running work on threads, with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from build_farm.store.backends.base import Backend

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS = 16


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `Executor.map`, but consumes `items` only as threads become free."""
    from concurrent.futures import Future, ThreadPoolExecutor  # Slow to import, and the loader never needs it.

    executor = ThreadPoolExecutor(threads)
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(executor.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def for_each(backend: Backend, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map small reads or writes over `items`, on threads if they are network requests."""
    return list(in_order(work, items, _REQUESTS) if backend.remote else map(work, items))
