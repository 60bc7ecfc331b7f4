"""The coordinator's handle on one build process."""

import contextlib
import fcntl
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
from typing import BinaryIO, TypeVar, cast

import msgspec

from build_farm.model.errors import NotImportableError
from build_farm.toolchains.registry import TOOLCHAINS
from build_farm.trace.gpu import EAGER_TORCH
from build_farm.workers import protocol
from build_farm.workers.diagnosis import ending, read_log
from build_farm.workers.machine import module_path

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
        """Whether a signal that no compiler sends itself ended it."""
        return self.code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

    def describe(self, timeout: float) -> str:
        """How it ended, with the last line that it printed."""
        if self.code is None:
            return f"did not finish within {timeout:g} s"
        last_line = (self.native or (self.python if self.code > 0 else "")).strip().splitlines()[-1:]
        return ": ".join([f"failed: the process {ending(self.code)}", *last_line])


class Process:
    def __init__(self, pid: int, channel: socket.socket, logs: Sequence[BinaryIO], parent: "Process | None") -> None:
        self.pid = pid
        self.alive = True
        self.children: set[Process] = set()
        self._channel = channel
        self._logs = logs
        self._parent = parent
        self._lock = threading.Lock()

    def ask(self, request: protocol.Request, reply: type[T], timeout: float, passing: Sequence[int] = ()) -> T:
        """Raises EndedError if the process ends, and NotImportableError if the request names what is not there."""
        with self._lock:
            if not self.alive:
                raise EndedError(-signal.SIGKILL, "", "")
            try:
                protocol.send(self._channel, request, passing)
                data = protocol.receive(self._channel, timeout)[0]
            except (EOFError, OSError) as error:
                late, logs = isinstance(error, TimeoutError), self.logs()
                code = self.end(thoroughly=late)
                raise EndedError(None if late else code, *logs) from None
        answer = msgspec.json.decode(data, type=protocol.Reply[reply])  # type: ignore[valid-type]
        if answer.error:
            raise NotImportableError(*answer.error)
        return cast(T, answer.value)

    def fork(self) -> "Process":
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            logs = [on_failure.enter_context(_new_log()) for _ in range(2)]
            on_failure.enter_context(ours)
            pid = self.ask(
                protocol.Fork(), int, _HOUSEKEEPING_SECONDS, [theirs.fileno(), *(log.fileno() for log in logs)]
            )
            on_failure.pop_all()
        self.children.add(child := Process(pid, ours, logs, self))
        return child

    def logs(self) -> tuple[str, str]:
        """What the last request printed: on descriptor 2, and from Python. The latter includes the IR that it kept."""
        native, python = ("" if log.closed else read_log(log.fileno()) for log in self._logs)
        return native, python

    def end(self, *, thoroughly: bool = False) -> int:
        """Kill it with its process group, and return its exit code. `thoroughly` kills its other descendants too."""
        if not self.alive:
            return -signal.SIGKILL
        self.alive = False
        if thoroughly:
            _kill_descendants(self.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.forget()
        return self._reap()

    def forget(self) -> None:
        """Close our side of a process that has ended."""
        self.alive = False
        self._channel.close()
        for log in self._logs:
            log.close()

    def _reap(self) -> int:
        assert self._parent is not None
        self._parent.children.discard(self)
        try:
            return self._parent.ask(protocol.Reap(self.pid), int, _HOUSEKEEPING_SECONDS)
        except EndedError:
            return -signal.SIGKILL  # A process is killed when its parent dies.


class Zygote(Process):
    """The root of a tree of processes. It is in a session of its own, so Ctrl-C reaches only the coordinator."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.scratch = tempfile.mkdtemp(prefix="build-farm-")
        native, python = _new_log(), _new_log()
        ours, theirs = socket.socketpair()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, self.scratch, str(theirs.fileno()), json.dumps(module_path())],
                env=clean_environment(self.scratch) | dict(env),
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=python,
                stderr=native,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        super().__init__(self._popen.pid, ours, [native, python], None)

    def end(self, *, thoroughly: bool = False) -> int:
        """It ends all its descendants once we hang up, so it is killed only if it does not."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        try:
            return self._popen.wait(0 if thoroughly else 10)
        except subprocess.TimeoutExpired:
            return super().end(thoroughly=True)
        finally:
            self.alive = False

    def close(self) -> None:
        """Any thread that waits for one of its descendants wakes with EndedError."""
        self.end()
        with self._lock:
            self.forget()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _reap(self) -> int:
        return self._popen.wait()


def _new_log() -> BinaryIO:
    """A file in memory. A printed error is the only sign of some miscompiles, so a full disk must not lose it."""
    descriptor = os.memfd_create("build-farm log")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return open(descriptor, "rb", buffering=0)


def _kill_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def clean_environment(scratch: str) -> dict[str, str]:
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
        **{name: value for spec in TOOLCHAINS.values() for name, value in spec.env.items()},
        # A build machine that has a GPU must give what one without gives.
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        **EAGER_TORCH,
        # Thread pools do not survive a fork, and we use the cores ourselves.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
    }
