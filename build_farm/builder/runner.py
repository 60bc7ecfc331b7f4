"""Running jobs on workers, so that no way for one to fail touches another."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct

from build_farm.model.errors import UsageError
from build_farm.model.variants import Built, Failed
from build_farm.planner.plan import MIN_IMPORT_SECONDS
from build_farm.toolchains.base import Job
from build_farm.workers import diagnosis, protocol
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError, Process


class JobLimits(Struct, frozen=True):
    seconds: float
    memory_bytes: int


class Attempt(Struct, frozen=True):
    outcome: Built | Failed
    code: bytes = b""
    # All that a failed job printed.
    log: str = ""
    ir: str = ""
    ran_back_end: bool = True


class Slot:
    """One worker at a time, kept for as long as its jobs succeed and need the same site."""

    def __init__(self, pool: Pool, limits: JobLimits, *, watching: bool = False) -> None:
        # If `watching`, the inputs of the last job's process.
        self.used: list[str] = []
        self._watching = watching
        self._pool = pool
        self._limits = limits
        self._worker: Process | None = None
        self._site: protocol.Site | None = None

    def run(self, site: protocol.Site, job: Job) -> Attempt:
        self.used = []
        try:
            return retried(lambda: self._attempt(site, job))
        except EndedError as ended:
            if ended.code is None:
                failure = diagnosis.timed_out(self._limits.seconds)
            else:
                failure = diagnosis.died(ended.code, ended.native, ended.python, self._limits.memory_bytes)
            return Attempt(failure, log=ended.native + ended.python)

    def retire(self) -> None:
        if self._worker and self._worker.alive:
            self._worker.end()
        self._worker = None

    def _attempt(self, site: protocol.Site, job: Job) -> Attempt:
        if self._worker is None or not self._worker.alive or site != self._site:
            self.retire()
            self._worker, self._site = self._pool.worker(site), site
        request = protocol.Compile(job, self._limits.memory_bytes)
        done = self._worker.ask(request, protocol.Done, self._limits.seconds)
        failed = isinstance(done.outcome, Failed)
        log = "".join(self._worker.logs()) if failed else ""
        if self._watching:
            self.used = self._worker.ask(protocol.Used(), list[str], MIN_IMPORT_SECONDS)
        # MLIR recovers from a failed assertion by a long jump, so trust no process that has seen a failure.
        if failed or done.needs_restart:
            self.retire()
        return Attempt(done.outcome, done.code, log, done.ir, done.ran_back_end)


Jobs = Sequence[tuple[protocol.Site, Job]]
# Stores the attempt of the job with this index. It may be called from any thread.
Keep = Callable[[int, Attempt], Built | Failed]
# A job's index, outcome and seconds.
Finished = tuple[int, Built | Failed, float]
# Starts the jobs in the order given, and yields each as it ends.
Runner = Callable[[Jobs, Keep], Iterator[Finished]]


@contextmanager
def open_runner(pool: Pool, limits: JobLimits, scheduler: str | None) -> Iterator[Runner]:
    if scheduler is None:
        yield partial(run_jobs, pool, limits)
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


def run_jobs(pool: Pool, limits: JobLimits, jobs: Jobs, keep: Keep) -> Iterator[Finished]:
    """The runner for this machine."""
    pending = deque(range(len(jobs)))
    finished: queue.SimpleQueue[Finished | BaseException] = queue.SimpleQueue()

    def work() -> None:
        slot = Slot(pool, limits)
        try:
            while True:
                try:
                    index = pending.popleft()
                except IndexError:
                    return
                started = time.monotonic()
                outcome = keep(index, slot.run(*jobs[index]))
                finished.put((index, outcome, time.monotonic() - started))
        except BaseException as error:
            finished.put(error)
        finally:
            slot.retire()

    for _ in range(min(pool.jobs, len(jobs))):
        pool.threads.submit(work)
    for _ in jobs:
        result = finished.get()
        if isinstance(result, BaseException):
            raise result
        yield result
