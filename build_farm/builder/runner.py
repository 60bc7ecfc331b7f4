"""Runs jobs on this machine's workers, so that no failure of one job affects another."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.errors import NotImportableError, UsageError
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Job, JobResult
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers import diagnosis, protocol
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError, Process

Task = tuple[protocol.Site, Job]
# Stores the result of the task with this index, and returns it without its code and log. Any thread may call it.
Store = Callable[[int, JobResult], JobResult]
# Starts the tasks in the order given, and yields each index and stored result as it ends.
Runner = Callable[[Sequence[Task], Store], Iterator[tuple[int, JobResult]]]


class JobLimits(Struct, frozen=True):
    seconds: float
    memory_bytes: int


class Slot:
    """One worker at a time, kept for as long as its jobs succeed and have the same scope."""

    def __init__(self, pool: Pool, limits: JobLimits, *, watching: bool = False) -> None:
        # If `watching`, the inputs of the last job's process.
        self.used: list[str] = []
        self._watching = watching
        self._pool = pool
        self._limits = limits
        self._worker: Process | None = None
        self._scope = ""

    def run(self, site: protocol.Site, job: Job) -> JobResult:
        toolchain_named(job.toolchain)  # An unknown one is an error, and not a failed compile.
        self.used, started = [], time.monotonic()
        try:
            result = retried(lambda: self._attempt(site, job))
        except NotImportableError as error:
            result = JobResult(Failed("source", str(error), str(error), error.remedy, cacheable=False))
        except EndedError as ended:
            if ended.code is None:
                failure = diagnosis.timed_out(self._limits.seconds)
            else:
                failure = diagnosis.died(ended.code, ended.native, ended.python, self._limits.memory_bytes)
            result = JobResult(failure, log=ended.native + ended.python, ran_back_end=True)
        return replace(result, seconds=time.monotonic() - started)

    def retire(self) -> None:
        if self._worker:
            self._worker.end()

    def _attempt(self, site: protocol.Site, job: Job) -> JobResult:
        if self._worker is None or not self._worker.alive or job.scope != self._scope:
            self.retire()
            self._worker, self._scope = self._pool.worker(site), job.scope
        result = self._worker.ask(protocol.Compile(job, self._limits.memory_bytes), JobResult, self._limits.seconds)
        if failed := isinstance(result.outcome, Failed):
            result = replace(result, log="".join(self._worker.logs()))
        if self._watching:
            self.used = self._worker.ask(protocol.Used(), list[str], self._pool.timeout)
        # MLIR recovers from a failed assertion by a long jump, so trust no process that has seen a failure.
        if failed or result.needs_restart:
            self.retire()
        return result


@contextmanager
def open_runner(pool: Pool, limits: JobLimits, scheduler: str | None) -> Iterator[Runner]:
    if scheduler is None:
        yield partial(run_locally, pool, limits)
        return
    if not scheduler.strip():
        raise UsageError("--scheduler is empty: give the address that `dask scheduler` prints, or leave the flag out.")
    try:
        from build_farm.builder.dask.cluster import cluster_runner
    except ImportError as error:
        raise UsageError(
            f"--scheduler needs Dask: {error}. Install build-farm with its `dask` extra: pip install '.[dask]'"
        ) from None
    with cluster_runner(pool, limits, scheduler) as runner:
        yield runner


def run_locally(pool: Pool, limits: JobLimits, tasks: Sequence[Task], store: Store) -> Iterator[tuple[int, JobResult]]:
    pool.expect(site for site, _ in tasks)
    pending = deque(range(len(tasks)))
    finished: queue.SimpleQueue[tuple[int, JobResult] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        slot = Slot(pool, limits)
        try:
            while True:
                try:
                    index = pending.popleft()
                except IndexError:
                    return
                finished.put((index, store(index, slot.run(*tasks[index]))))
        except BaseException as error:
            finished.put(error)
        finally:
            slot.retire()

    for _ in range(min(pool.jobs, len(tasks))):
        pool.threads.submit(work)
    for _ in tasks:
        result = finished.get()
        if isinstance(result, BaseException):
            raise result
        yield result
