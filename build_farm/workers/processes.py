"""The coordinator's handle on one build process."""

import contextlib
import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from build_farm.workers import protocol
from build_farm.workers.diagnosis import read_log

T = TypeVar("T")

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from build_farm.workers.worker import main; main(int(sys.argv.pop()), sys.argv.pop())"
)
_HOUSEKEEPING_SECONDS = 120
# Each compile allocates and frees its whole IR. With these, malloc keeps that memory for the next, in huge pages.
_MALLOC = {"hugetlb": 1, "top_pad": 2**24, "mmap_threshold": 2**24, "trim_threshold": 2**27, "tcache_count": 1000}


class EndedError(Exception):
    """The process gave no answer, and is gone. `code` is None if we killed it at the timeout."""

    def __init__(self, code: int | None, native: str, python: str) -> None:
        self.code = code
        self.native = native
        self.python = python

    @property
    def from_outside(self) -> bool:
        """A compiler sends itself none of these."""
        return self.code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Process:
    def __init__(self, pid: int, channel: socket.socket, scratch: str, parent: "Process | None") -> None:
        self.pid = pid
        self.alive = True
        self._channel = channel
        self._scratch = scratch
        self._parent = parent
        self._lock = threading.Lock()

    def ask(self, request: protocol.Request, reply: type[T], timeout: float, passing: Sequence[int] = ()) -> T:
        with self._lock:
            if not self.alive:
                raise EndedError(-signal.SIGKILL, "", "")
            try:
                protocol.send(self._channel, request, passing)
                return msgspec.json.decode(protocol.receive(self._channel, timeout)[0], type=reply)
            except (EOFError, OSError) as error:
                late, logs = isinstance(error, TimeoutError), self.logs()
                code = self.end(thoroughly=late)
                raise EndedError(None if late else code, *logs) from None

    def fork(self) -> "Process":
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = self.ask(protocol.Fork(), int, _HOUSEKEEPING_SECONDS, [theirs.fileno()])
            except EndedError:
                ours.close()
                raise
        return Process(pid, ours, self._scratch, self)

    def logs(self) -> tuple[str, str]:
        """What the last request printed: on descriptor 2, and from Python. The IR that it kept leads the latter."""
        native, python = map(read_log, protocol.log_paths(self._scratch, self.pid))
        return native, read_log(protocol.ir_path(self._scratch, self.pid)) + python

    def end(self, *, thoroughly: bool = False) -> int:
        """Kill it with its process group, and return its exit code. `thoroughly` hunts down other children too."""
        self.alive = False
        if thoroughly:
            _kill_descendants(self.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._channel.close()
        code = self._reap()
        for path in (*protocol.log_paths(self._scratch, self.pid), protocol.ir_path(self._scratch, self.pid)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        return code

    def forget(self) -> None:
        """Let go of a process that its zygote has already ended."""
        self.alive = False
        self._channel.close()

    def _reap(self) -> int:
        assert self._parent is not None
        try:
            return self._parent.ask(protocol.Reap(self.pid), int, _HOUSEKEEPING_SECONDS)
        except EndedError:
            return -signal.SIGKILL  # A process is killed when its parent dies.


class Zygote(Process):
    """The root of a family of processes. It is in a session of its own, so Ctrl-C reaches us alone."""

    def __init__(self, env: Mapping[str, str]) -> None:
        scratch = tempfile.mkdtemp(prefix="build-farm-")
        ours, theirs = socket.socketpair()
        with theirs, open(f"{scratch}/start", "wb") as log:
            arguments = [scratch, str(theirs.fileno()), json.dumps(module_path())]
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                env=_clean_environment(scratch) | dict(env),
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        super().__init__(self._popen.pid, ours, scratch, None)

    def logs(self) -> tuple[str, str]:
        native, python = super().logs()
        return native, read_log(f"{self._scratch}/start") + python

    def end(self, *, thoroughly: bool = False) -> int:
        """It ends its whole family once we hang up, so it is killed only if it does not."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        try:
            return self._popen.wait(0 if thoroughly else 10)
        except subprocess.TimeoutExpired:
            return super().end(thoroughly=True)
        finally:
            self.alive = False

    def close(self) -> None:
        """Any thread that waits for one of the family wakes with EndedError."""
        self.end()
        with self._lock:
            self.forget()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _reap(self) -> int:
        return self._popen.wait()


def _kill_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def module_path() -> list[str]:
    """Ours, less the current and the script's folder: a build must not depend on where it was started."""
    ours = str(Path(__file__).absolute().parents[2])
    local = {os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0]))} - {ours}
    return [*(path for path in map(os.path.abspath, sys.path) if path not in local), ours]


def _clean_environment(scratch: str) -> dict[str, str]:
    # The interpreter itself may need these two in order to start.
    needed = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    return needed | {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}",
        "HOME": scratch,
        "TMPDIR": scratch,
        "USER": "build-farm",
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_DISABLE_LINE_INFO": "1",
        # A build machine that has a GPU must give what one without gives.
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        # What torch.compile makes cannot be served, so a trace runs such a function as it is written.
        "TORCH_COMPILE_DISABLE": "1",
        # Thread pools do not survive a fork, and we use the cores ourselves.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    }
