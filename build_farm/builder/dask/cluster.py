"""The runner for a Dask cluster."""

import asyncio
import logging
import math
import os
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from build_farm.builder.dask.connection import connected
from build_farm.builder.dask.dispatcher import Dispatcher
from build_farm.builder.dask.payload import payload_for
from build_farm.builder.runner import JobLimits, Runner, Store, Task, run_locally
from build_farm.model.errors import UsageError
from build_farm.model.variants import Built
from build_farm.toolchains.base import JobResult
from build_farm.workers.pool import Pool

_WAIT_SECONDS = "60"


@contextmanager
def cluster_runner(pool: Pool, limits: JobLimits, address: str) -> Iterator[Runner]:
    wait_seconds, warn_once = _wait_seconds(), cache(_warn)
    with connected(address) as (client, loop):

        def run(tasks: Sequence[Task], store: Store) -> Iterator[tuple[int, JobResult]]:
            dispatcher = Dispatcher(client, payload_for(pool, limits, tasks), tasks, wait_seconds, warn_once)
            yield from _run_on_cluster(dispatcher, loop, store)
            # A job that the cluster gave back, and that fails here too, has failed for reasons of its own.
            returned, reasons = sorted(dispatcher.returned), []
            local = [tasks[index] for index in returned]
            for at, result in run_locally(pool, limits, local, lambda at, result: store(returned[at], result)):
                if isinstance(result.outcome, Built):
                    reasons.append(dispatcher.returned[returned[at]])
                yield returned[at], result
            if reasons:
                _warn(f"the cluster left {len(reasons):,} of {len(tasks):,} compiles to this machine: {reasons[0]}")

        yield run


def _run_on_cluster(
    dispatcher: Dispatcher, loop: asyncio.AbstractEventLoop, store: Store
) -> Iterator[tuple[int, JobResult]]:
    finished: queue.SimpleQueue[tuple[int, JobResult] | Exception | None] = queue.SimpleQueue()

    def deliver(index: int, result: JobResult) -> None:
        try:
            finished.put((index, store(index, result)))
        except Exception as error:
            finished.put(error)

    running = asyncio.run_coroutine_threadsafe(dispatcher.run(deliver), loop)
    running.add_done_callback(lambda _: finished.put(None))
    while item := finished.get():
        if isinstance(item, Exception):
            running.cancel()
            raise item
        yield item
    running.result()


def _wait_seconds() -> float:
    text = os.environ.get("BUILD_FARM_WORKER_WAIT") or _WAIT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UsageError(f"BUILD_FARM_WORKER_WAIT cannot be `{text}`: give a number of seconds.")
    return seconds


def _warn(message: str) -> None:
    logging.getLogger("build_farm").warning("warning: %s", message)
