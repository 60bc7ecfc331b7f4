"""Runs jobs on this machine's workers, so that no failure of one job affects another."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from build_farm.builder.options import JobLimits
from build_farm.model.errors import NotImportableError, UsageError
from build_farm.model.variants import Failed
from build_farm.toolchains.base import SOURCE_CHANGED, Job, JobResult
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers import diagnosis, protocol
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError, Process

Task = tuple[protocol.Site, Job]
# Stores the result of the task with this index, and returns it without its code and log. Any thread may call it.
Store = Callable[[int, JobResult], JobResult]
# Starts the tasks in the order given, and yields each index and stored result as it ends.
Runner = Callable[[Sequence[Task], Store], Iterator[tuple[int, JobResult]]]


class Slot:
    """One worker at a time, kept for as long as its jobs succeed and have the same scope."""

    def __init__(self, pool: Pool, limits: JobLimits, *, watching: bool = False) -> None:
        # If `watching`, the inputs of the last job's process.
        self.used: list[str] = []
        self._watching = watching
        self._pool = pool
        self._limits = limits
        self._worker: Process | None = None
        self._scope: object = None

    def run(self, site: protocol.Site, job: Job) -> JobResult:
        toolchain_named(job.toolchain)  # An unknown one is an error, and not a failed compile.
        started, is_fresh = time.monotonic(), not self._can_reuse_worker(job)
        result = self._run_once(site, job)
        if isinstance(failure := result.outcome, Failed) and failure != job.previous:
            # An earlier job may have changed what the kernel reads. And a tool that met a disk that was full for a
            # moment need not say so, so a failure that may be dropped must happen twice.
            may_be_leftover = failure.kind == "source" and not failure.cacheable and not is_fresh
            if may_be_leftover or (job.may_fail and failure.cacheable and failure.kind in ("compile", "crash")):
                result = self._run_once(site, job)
        return replace(result, seconds=time.monotonic() - started)

    def retire(self) -> None:
        if self._worker:
            self._worker.end()

    def _run_once(self, site: protocol.Site, job: Job) -> JobResult:
        self.used = []
        try:
            result = retried(lambda: self._attempt(site, job))
        except NotImportableError as error:
            result = JobResult(Failed("source", str(error), str(error), error.remedy, cacheable=False))
        except EndedError as ended:
            result = self._ended(ended)
        if isinstance(failure := result.outcome, Failed) and failure != job.previous:
            return replace(result, outcome=diagnosis.machine_fault(failure, result.log) or failure)
        return result

    def _can_reuse_worker(self, job: Job) -> bool:
        # LLVM keeps some settings for the life of a process.
        is_same = (job.scope, job.specialization.knobs) == self._scope and job.mode != "reference" and not job.capture
        return bool(self._worker and self._worker.alive and is_same)

    def _attempt(self, site: protocol.Site, job: Job) -> JobResult:
        if not self._can_reuse_worker(job):
            self.retire()
            self._worker, self._scope = self._pool.worker(site), (job.scope, job.specialization.knobs)
        worker, deadline = self._worker, time.monotonic() + self._limits.seconds
        assert worker is not None
        front = worker.ask(
            protocol.FrontEnd(job, self._limits.memory_bytes), protocol.FrontEndResult, self._limits.seconds
        )
        is_reused = bool(front.ir_digest and job.previous and job.previous.ir_digest == front.ir_digest)
        if front.failure:
            result = JobResult(front.failure, ran_back_end=front.failure.kind != "source")
        elif is_reused and job.previous:
            result = JobResult(job.previous)
        elif job.mode == "check":
            result = JobResult(SOURCE_CHANGED)
        else:
            try:
                result = worker.ask(protocol.BackEnd(), JobResult, max(deadline - time.monotonic(), 0.001))
            except EndedError as ended:
                if ended.from_outside:
                    raise
                result = self._ended(ended)
        result = replace(result, outcome=replace(result.outcome, ir_digest=front.ir_digest), inputs=front.inputs)
        failed = isinstance(result.outcome, Failed) and not is_reused
        if failed and worker.alive:
            result = replace(result, log="".join(worker.logs()))
        if self._watching and worker.alive:
            self.used = worker.ask(protocol.Used(), protocol.UsedInputs, self._pool.timeout).items
        # MLIR recovers from a failed assertion by a long jump, so trust no process that has seen a failure.
        if failed or result.needs_restart or job.capture:
            self.retire()
        return result

    def _ended(self, ended: EndedError) -> JobResult:
        if ended.code is None:
            failure = diagnosis.timed_out(self._limits.seconds)
        else:
            failure = diagnosis.died(ended.code, ended.native, ended.python, self._limits.memory_bytes)
        return JobResult(failure, log=ended.native + ended.python, ran_back_end=True)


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
