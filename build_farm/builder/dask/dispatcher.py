"""Hands jobs to a cluster's workers as they come and go.

Each thread of a worker holds one job at a time, so jobs start in order and the futures are as few as the threads.
Tasks are pinned to a worker, since Dask cannot know which workers were refused.
"""

import asyncio
import operator
import pkgutil
import queue
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import msgspec
import zstandard
from distributed import KilledWorker

from build_farm.builder.dask import agent
from build_farm.builder.dask.libraries import package_digest
from build_farm.builder.dask.payload import Payload
from build_farm.builder.runner import Store, Task
from build_farm.model.encoding import digest_of
from build_farm.model.errors import UsageError
from build_farm.model.variants import Built, Failed
from build_farm.toolchains.base import JobResult
from build_farm.workers.pool import TRIES

_POLL_SECONDS = 0.5


class _LostError(Exception):
    """The worker has left or restarted."""


class _RefusedError(Exception):
    """The worker cannot be used for this build."""


class Dispatcher:
    def __init__(
        self, client: Any, payload: Payload, tasks: Sequence[Task], wait_seconds: float, warn: Callable[[str], None]
    ) -> None:
        # The jobs that the coordinator must run, each with the reason.
        self.returned: dict[int, str] = {}
        self._client = client
        self._setup = package_digest(), zstandard.compress(msgspec.json.encode(payload))
        self._tasks = tasks
        self._wait_seconds = wait_seconds
        self._warn = warn
        self._waiting: asyncio.PriorityQueue[int] = asyncio.PriorityQueue()
        self._finished: queue.SimpleQueue[tuple[int, JobResult] | Exception | None] = queue.SimpleQueue()
        self._losses: Counter[int] = Counter()
        self._refused: dict[str, str] = {}

    def results(self, store: Store) -> Iterator[tuple[int, JobResult]]:
        """Yield each stored result, until all jobs have finished or are in `returned`."""
        self._store = store
        running = asyncio.run_coroutine_threadsafe(self._dispatch(), self._client.loop.asyncio_loop)
        running.add_done_callback(lambda _: self._finished.put(None))
        try:
            while item := self._finished.get():
                if isinstance(item, Exception):
                    raise item
                yield item
            running.result()
        finally:
            running.cancel()

    def _deliver(self, index: int, result: JobResult) -> None:
        try:
            self._finished.put((index, self._store(index, result)))
        except Exception as error:
            self._finished.put(error)

    async def _dispatch(self) -> None:
        for index in range(len(self._tasks)):
            self._waiting.put_nowait(index)
        all_done = asyncio.create_task(self._waiting.join())
        sessions: dict[str, asyncio.Task[None]] = {}
        last_served = time.monotonic()
        try:
            while not all_done.done():
                threads = await self._workers()
                for address, session in list(sessions.items()):
                    if session.done():
                        sessions.pop(address).result()
                    elif address not in threads:
                        self._warn(f"lost the worker {address}; its jobs will run again")
                        sessions.pop(address).cancel()
                self._refused = {address: why for address, why in self._refused.items() if address in threads}
                for address in threads.keys() - sessions.keys() - self._refused.keys():
                    sessions[address] = asyncio.create_task(self._run_worker(address, threads[address]))
                if sessions:
                    last_served = time.monotonic()
                elif not all_done.done():
                    self._wait(time.monotonic() - last_served)
                await asyncio.wait([all_done], timeout=_POLL_SECONDS)
        finally:
            for task in (all_done, *sessions.values()):
                task.cancel()

    async def _workers(self) -> dict[str, int]:
        """Return each worker's number of threads."""
        try:
            return dict(await self._client.nthreads())
        except (OSError, RuntimeError, AttributeError):  # The last two come from a client that has given up.
            raise UsageError("lost the Dask scheduler. Finished work is kept; build again once it is back.") from None

    def _wait(self, seconds: float) -> None:
        if seconds < self._wait_seconds:
            self._warn(f"no usable worker; waiting up to {self._wait_seconds:g} s for one to join")
        elif self._refused:
            reasons = "".join(f"\n  {address}: {why}" for address, why in sorted(self._refused.items()))
            raise UsageError(
                f"every worker of the Dask cluster was refused:{reasons}\n"
                "Give the workers the same build-farm, compiler and libraries as this machine."
            )
        else:
            raise UsageError(
                f"the Dask cluster had no worker for {self._wait_seconds:g} s. Start one with `dask worker ADDRESS`, "
                "or raise BUILD_FARM_WORKER_WAIT."
            )

    async def _run_worker(self, address: str, threads: int) -> None:
        """Use one worker until it is lost or refused."""
        lease = f"build-farm-lease-{uuid.uuid4().hex}"
        # A function is named, not pickled, so that a worker that lacks it says so and the scheduler need not have it.
        serve = self._submit(address, lease, pkgutil.resolve_name, f"{agent.__name__}:serve")
        # Dask would take the key's text for a reference to its value.
        name = lease.encode()
        try:
            if reason := await self._call(address, serve, name, *self._setup):
                raise _RefusedError(reason)
            async with asyncio.TaskGroup() as group:
                for _ in range(threads):
                    group.create_task(self._run_thread(address, serve, name))
        except* _LostError:
            pass
        except* _RefusedError as refusals:
            why = self._refused[address] = str(refusals.exceptions[0])
            self._warn(f"refused the worker {address}: {why}")
        finally:
            serve.release()

    async def _run_thread(self, address: str, serve: Any, lease: bytes) -> None:
        while True:
            index = await self._waiting.get()
            try:
                data = await self._call(address, serve, lease, None, msgspec.json.encode(self._tasks[index]))
                reply = _verified(data, self._tasks[index][1].previous)
            except BaseException:
                self._retry(index)
                raise
            if isinstance(reply, str):
                self.returned[index] = f"on {address}, {reply}"
                self._waiting.task_done()
                continue
            # The result has arrived, so it is kept even if the worker is lost meanwhile.
            stored = asyncio.get_running_loop().run_in_executor(None, self._deliver, index, reply)
            stored.add_done_callback(lambda _: self._waiting.task_done())
            await asyncio.shield(stored)

    def _retry(self, index: int) -> None:
        self._losses[index] += 1
        if self._losses[index] < TRIES:
            self._waiting.put_nowait(index)
        else:
            self.returned[index] = f"{TRIES} workers were lost or refused while they held the job"
        self._waiting.task_done()

    async def _call(self, address: str, function: Any, *arguments: object) -> Any:
        future = self._submit(address, f"build-farm-{uuid.uuid4().hex}", operator.call, function, *arguments)
        try:
            return await future
        except (CancelledError, KilledWorker):
            raise _LostError from None
        except ImportError as error:
            raise _RefusedError(f"it lacks build-farm, or has another version: {error}") from None
        except UsageError as error:
            raise _RefusedError(error) from None
        except Exception as error:
            raise _RefusedError(f"it failed: {type(error).__name__}: {error}") from None
        finally:
            future.release()

    def _submit(self, address: str, key: str, *call: object) -> Any:
        return self._client.submit(*call, key=key, workers=[address], allow_other_workers=False)


def _verified(data: bytes | None, previous: Built | Failed | None) -> JobResult | str:
    if data is None:
        raise _LostError
    try:
        reply: JobResult | str = msgspec.json.decode(data, type=JobResult | str)
    except msgspec.DecodeError as error:
        raise _RefusedError(f"its reply cannot be read: {error}") from None
    if isinstance(reply, JobResult) and isinstance(built := reply.outcome, Built):
        code = reply.code
        is_previous = not code and built == previous
        sent = (
            set(map(digest_of, (code, *reply.files))),
            sum(file.size for file in built.files) if built.files else len(code),
        )
        if not is_previous and (set(built.blobs), built.size) != sent:
            raise _RefusedError(f"it sent a code object that does not match its digest {built.digest}")
    return reply
