"""Doing several things at once, with flat memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from build_farm.store.backends.base import Storage

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS = 16


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Like `Executor.map`, but it reads no further ahead than it must."""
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


def for_each(storage: Storage, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """For small reads and writes, which gain from threads only where they are requests."""
    return list(in_order(work, items, _REQUESTS) if storage.remote else map(work, items))
