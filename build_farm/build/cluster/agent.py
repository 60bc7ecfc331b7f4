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

from build_farm.build.cluster.installed import own_code
from build_farm.build.cluster.kit import Bench, Kit, Task
from build_farm.model.errors import BuildFarmError

_WATCH_SECONDS = 0.1
_benches: dict[str, Bench] = {}


def serve(lease: bytes, code: str | None, message: bytes) -> str | bytes | None:
    """The first message of a lease is a kit, and comes with the coordinator's `own_code`. Each later one is a task."""
    return _admit(lease.decode(), code, message) if code else _run(lease.decode(), message)


def _admit(lease: str, code: str, kit: bytes) -> str:
    """Set up for a build, or say why not. All is undone when the scheduler drops the key `lease`."""
    if code != own_code():
        return "it has another version of build-farm"
    worker = get_worker()
    folder = tempfile.mkdtemp(prefix="build-farm-", dir=worker.local_directory)
    try:
        bench = _benches[lease] = Bench(msgspec.json.decode(zstandard.decompress(kit), type=Kit), folder)
        return bench.objection()
    except BuildFarmError as error:
        return str(error).partition("\n")[0]
    finally:
        threading.Thread(target=_watch, args=(worker, lease, folder), name="build-farm lease", daemon=True).start()


def _run(lease: str, task: bytes) -> bytes | None:
    """None if the lease has ended."""
    bench = _benches.get(lease)
    try:
        reply = bench.run(*msgspec.json.decode(task, type=Task)) if bench else None
    except Exception:
        if lease in _benches:
            raise
        return None
    return msgspec.json.encode(reply) if lease in _benches else None


def _watch(worker: Any, lease: str, folder: str) -> None:
    # The scheduler drops a client's keys however the client ends, even by SIGKILL.
    while lease in worker.data and worker.status.name not in ("closing", "closed", "failed"):
        time.sleep(_WATCH_SECONDS)
    if bench := _benches.pop(lease, None):
        bench.close()
    shutil.rmtree(folder, ignore_errors=True)
