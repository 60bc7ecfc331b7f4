"""What runs inside a Dask worker. It starts the same isolated processes as a local build, and imports no kernel.

Arguments and results are plain bytes and text, so the scheduler needs nothing but Dask.
"""

import shutil
import tempfile
import threading
import time
from typing import Any

import msgspec
import zstandard
from distributed import get_worker

from build_farm.builder.dask.libraries import package_digest
from build_farm.builder.dask.payload import Payload, RemotePool
from build_farm.builder.runner import Task
from build_farm.model.errors import BuildFarmError

_WATCH_SECONDS = 0.1
_pools: dict[str, RemotePool] = {}


def serve(lease: bytes, code: str | None, message: bytes) -> str | bytes | None:
    """Handle a message. A lease's first is a payload, with the coordinator's `package_digest`; the rest are tasks."""
    return _admit(lease.decode(), code, message) if code else _run(lease.decode(), message)


def _admit(lease: str, code: str, payload: bytes) -> str:
    """Set up for a build, or say why not. All is undone when the scheduler drops the key `lease`."""
    if code != package_digest():
        return "it has another version of build-farm"
    worker = get_worker()
    folder = tempfile.mkdtemp(prefix="build-farm-", dir=worker.local_directory)
    try:
        _pools[lease] = RemotePool(msgspec.json.decode(zstandard.decompress(payload), type=Payload), folder)
        return _pools[lease].incompatibility()
    except BuildFarmError as error:
        return str(error).partition("\n")[0]
    finally:
        threading.Thread(target=_watch, args=(worker, lease, folder), name="build-farm lease", daemon=True).start()


def _run(lease: str, task: bytes) -> bytes | None:
    """Run a task. None if the lease has ended."""
    remote_pool = _pools.get(lease)
    try:
        reply = remote_pool.run(*msgspec.json.decode(task, type=Task)) if remote_pool else None
    except Exception:
        if lease in _pools:
            raise
        return None
    return msgspec.json.encode(reply) if lease in _pools else None


def _watch(worker: Any, lease: str, folder: str) -> None:
    # The scheduler drops a client's keys however the client ends, even by SIGKILL.
    while lease in worker.data and worker.status.name not in ("closing", "closed", "failed"):
        time.sleep(_WATCH_SECONDS)
    if remote_pool := _pools.pop(lease, None):
        remote_pool.close()
    shutil.rmtree(folder, ignore_errors=True)
