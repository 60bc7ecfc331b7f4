"""A Dask client, on a thread and an event loop of its own so that it can be stopped at any point."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import dask.config
from distributed import Client

from build_farm.model.errors import UsageError

_CLOSE_SECONDS = 5
# The sources travel in a task's arguments, once for each worker.
_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


@contextmanager
def connected(address: str) -> Iterator[tuple[Any, asyncio.AbstractEventLoop]]:
    """An asynchronous client, and the loop on which alone it may be used."""
    opened: Future[Any] = Future()

    async def hold() -> None:
        client = None
        try:
            client = Client(address, asynchronous=True, set_as_default=False, direct_to_workers=False)
            opened.set_result(await client)
            await asyncio.Event().wait()
        except Exception as error:  # Dask raises many kinds for a bad address or certificate.
            opened.set_exception(_unreachable(address, error))
        finally:
            if client:
                await client.close()

    loop = asyncio.new_event_loop()
    holding = loop.create_task(hold())

    def spin() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner, suppress(Exception, asyncio.CancelledError):
            runner.run(asyncio.wait([holding]))

    thread = threading.Thread(target=spin, name="build-farm dask", daemon=True)
    with dask.config.set(_SETTINGS), _silenced():
        thread.start()
        try:
            yield opened.result(), loop
        finally:
            with suppress(RuntimeError):  # The loop has ended by itself.
                loop.call_soon_threadsafe(holding.cancel)
            thread.join(_CLOSE_SECONDS)


def _unreachable(address: str, error: Exception) -> UsageError:
    cause = f"{error} ({error.__cause__})" if str(error.__cause__ or "") else str(error)
    remedy = "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
    if address.startswith("tls://"):
        remedy = (
            "Check the address, and the files named by DASK_DISTRIBUTED__COMM__TLS__CA_FILE, "
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY."
        )
    return UsageError(f"cannot reach the Dask scheduler `{address}`: {cause}\n{remedy}")


@contextmanager
def _silenced() -> Iterator[None]:
    """Dask logs a traceback for each fault that it also raises."""
    loggers = map(logging.getLogger, ("distributed", "distributed.client", "tornado.application", "tornado.general"))
    levels = {logger: logger.level for logger in loggers}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
