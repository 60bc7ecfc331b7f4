"""The runner for a Dask cluster."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import dask.config
from distributed import Client
from msgspec.structs import replace

from build_farm.builder.dask.dispatcher import Dispatcher
from build_farm.builder.dask.payload import payload_for
from build_farm.builder.options import JobLimits
from build_farm.builder.runner import Runner, Store, Task, run_locally
from build_farm.model.errors import UsageError
from build_farm.model.variants import Built
from build_farm.toolchains.base import JobResult
from build_farm.workers.pool import Pool

_WAIT_SECONDS = "60"
_CLOSE_SECONDS = 5
# The sources travel in a task's arguments, once for each worker.
_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


@contextmanager
def cluster_runner(pool: Pool, limits: JobLimits, address: str) -> Iterator[Runner]:
    wait_seconds, warn = _wait_seconds(), cache(partial(logging.getLogger("build_farm").warning, "warning: %s"))

    def run(tasks: Sequence[Task], store: Store) -> Iterator[tuple[int, JobResult]]:
        """Run captures on this machine, since their inputs are not known in advance, and the rest on the cluster."""
        for is_local, runner in ((False, run_on_cluster), (True, partial(run_locally, pool, limits))):
            if places := [at for at, (_, job) in enumerate(tasks) if bool(job.capture) == is_local]:
                yield from _run_some(runner, tasks, places, store)

    def run_on_cluster(tasks: Sequence[Task], store: Store) -> Iterator[tuple[int, JobResult]]:
        payload, inputs = payload_for(pool, limits, tasks)
        dispatcher = Dispatcher(client, payload, tasks, wait_seconds, warn)
        for index, result in dispatcher.results(store):
            yield index, replace(result, inputs=inputs.local(tasks[index][1].scope, result.inputs))
        # A returned job that also fails here was not the cluster's fault, so it needs no warning.
        reasons = []
        for index, result in _run_some(partial(run_locally, pool, limits), tasks, sorted(dispatcher.returned), store):
            if isinstance(result.outcome, Built):
                reasons.append(dispatcher.returned[index])
            yield index, result
        if reasons:
            warn(f"the cluster left {len(reasons):,} of {len(tasks):,} compiles to this machine: {reasons[0]}")

    with dask.config.set(_SETTINGS), _silenced():
        client = _connect(address)
        try:
            yield run
        finally:
            with suppress(OSError):  # The scheduler may be gone.
                client.close(_CLOSE_SECONDS)


def _run_some(
    runner: Runner, tasks: Sequence[Task], places: list[int], store: Store
) -> Iterator[tuple[int, JobResult]]:
    for at, result in runner([tasks[index] for index in places], lambda at, result: store(places[at], result)):
        yield places[at], result


def _wait_seconds() -> float:
    text = os.environ.get("BUILD_FARM_WORKER_WAIT") or _WAIT_SECONDS
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise UsageError(f"invalid BUILD_FARM_WORKER_WAIT `{text}`: give a number of seconds.")


def _connect(address: str) -> Any:
    try:
        return Client(address, set_as_default=False, direct_to_workers=False)
    except Exception as error:  # Dask raises many kinds for a bad address or certificate.
        cause = f"{error} ({error.__cause__})" if str(error.__cause__ or "") else str(error)
    remedy = "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
    if address.startswith("tls://"):
        remedy = (
            "Check the address, and the files named by DASK_DISTRIBUTED__COMM__TLS__CA_FILE, "
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY."
        )
    raise UsageError(f"cannot reach the Dask scheduler `{address}`: {cause}\n{remedy}")


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence Dask, which logs a traceback for each error that it also raises."""
    loggers = map(logging.getLogger, ("distributed", "distributed.client", "tornado.application", "tornado.general"))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
