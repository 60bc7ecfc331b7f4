"""The runner for a Dask cluster."""

import asyncio
import logging
import math
import os
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from build_farm.builder.dask.connection import connected
from build_farm.builder.dask.dispatcher import Dispatcher
from build_farm.builder.dask.payload import Ran, payload_for
from build_farm.builder.runner import Finished, JobLimits, Jobs, Keep, Runner, run_jobs
from build_farm.model.errors import UsageError
from build_farm.model.variants import Built
from build_farm.workers.pool import Pool

_WAIT_SECONDS = "60"


@contextmanager
def cluster_runner(pool: Pool, limits: JobLimits, address: str) -> Iterator[Runner]:
    """Enter it before planning, so that the pool notes the files that the kernels use."""
    patience, warn_once = _patience(), cache(_warn)
    with connected(address) as (client, loop):

        def run(jobs: Jobs, keep: Keep) -> Iterator[Finished]:
            if jobs:
                dispatch = Dispatcher(client, payload_for(pool, limits, jobs), jobs, patience, warn_once)
                yield from _there(dispatch, loop, keep)
                yield from _here(dispatch.returned, pool, limits, jobs, keep)

        yield run


def _there(dispatch: Dispatcher, loop: asyncio.AbstractEventLoop, keep: Keep) -> Iterator[Finished]:
    finished: queue.SimpleQueue[Finished | Exception | None] = queue.SimpleQueue()

    def deliver(index: int, ran: Ran) -> None:
        try:
            finished.put((index, keep(index, ran.attempt), ran.seconds))
        except Exception as error:
            finished.put(error)

    running = asyncio.run_coroutine_threadsafe(dispatch.run(deliver), loop)
    running.add_done_callback(lambda _: finished.put(None))
    while result := finished.get():
        if isinstance(result, Exception):
            running.cancel()
            raise result
        yield result
    running.result()


def _here(returned: dict[int, str], pool: Pool, limits: JobLimits, jobs: Jobs, keep: Keep) -> Iterator[Finished]:
    """The jobs that the cluster gave back. One that fails here too has failed for reasons of its own."""
    indexes = sorted(returned)
    own = [jobs[index] for index in indexes]
    reasons = []
    for at, outcome, seconds in run_jobs(pool, limits, own, lambda at, attempt: keep(indexes[at], attempt)):
        if isinstance(outcome, Built):
            reasons.append(returned[indexes[at]])
        yield indexes[at], outcome, seconds
    if reasons:
        _warn(f"the cluster left {len(reasons):,} of {len(jobs):,} compiles to this machine: {reasons[0]}")


def _patience() -> float:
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
