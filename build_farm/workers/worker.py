"""The program that every build process runs.

A zygote imports the compiler once. A template, forked from it, poses as one target and imports the user's
kernels. A worker, forked from a template, compiles. All three serve requests in the same loop.
"""

import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import resource
import shutil
import signal
import socket
import sys
import traceback
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import msgspec

from build_farm.model.variants import Failed
from build_farm.toolchains.base import Unchanged
from build_farm.toolchains.common.imports import use_sources
from build_farm.workers import protocol
from build_farm.workers.checks import check_object
from build_farm.workers.dependencies import Inputs
from build_farm.workers.diagnosis import explain, keep_ir, out_of_memory, read_log, unreported_error

if TYPE_CHECKING:
    from build_farm.workers.compilers import Compilers

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STACK_BYTES = 8 * 2**20
_RESTART_BYTES = 256 * 2**20


def main(descriptor: int, scratch: str) -> NoReturn:
    _capture_output(scratch)
    # Whether deep recursion in LLVM overflows must not depend on the shell's ulimit.
    _set_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _set_limit(resource.RLIMIT_CORE, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    faulthandler.enable(1)
    import build_farm.workers.compilers  # noqa: F401

    _Server(descriptor, scratch).serve()
    # The coordinator has gone, perhaps by SIGKILL, so cleaning up falls to us.
    _end_descendants()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


class _Server:
    def __init__(self, descriptor: int, scratch: str) -> None:
        self._scratch = scratch
        self._compilers: Compilers | None = None
        self._inputs: Inputs | None = None
        self._listen(descriptor)

    def _listen(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._channel = socket.socket(fileno=descriptor)
        self._resident = _memory()[1]

    def serve(self) -> None:
        decoder = msgspec.json.Decoder(protocol.Request)
        while True:
            try:
                data, descriptors = protocol.receive(self._channel)
            except (EOFError, ConnectionError):
                return
            for output in (1, 2):
                os.ftruncate(output, 0)
            reply = self._answer(decoder.decode(data), descriptors)
            with contextlib.suppress(ConnectionError):
                protocol.send(self._channel, reply)

    def _answer(self, request: protocol.Request, descriptors: list[int]) -> object:
        from build_farm.workers.compilers import Compilers

        match request:
            case protocol.Ready():
                return None
            case protocol.Fork():
                return self._fork(descriptors[0])
            case protocol.Reap(pid):
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            case protocol.Enter(site):
                self._inputs = Inputs(self._scratch)
                use_sources(site.folder, site.python_path)
                self._compilers = Compilers(site.target)
                return None
        assert self._compilers and self._inputs
        match request:
            case protocol.Used():
                return self._inputs.used()
            case protocol.Load(entry):
                return protocol.Loaded(self._compilers.load(entry))
            case protocol.Bind(entry):
                return protocol.Bound(self._compilers.bind(entry), self._inputs.seen())
            case protocol.Discover(place):
                from build_farm.toolchains.triton.discovery import discover

                return discover(place)
            case protocol.TraceCalls(entry, start, stop):
                trace = self._compilers.trace(entry, range(start, stop))
                trace.inputs = self._inputs.seen() if request.with_inputs else None
                return trace
            case protocol.Compile():
                return self._compile(self._compilers, request)

    def _fork(self, descriptor: int) -> int:
        gc.freeze()  # So that the child's collections neither scan nor copy what it inherits.
        if pid := os.fork():
            os.close(descriptor)
            return pid
        try:
            self._channel.close()
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            _capture_output(self._scratch)
            self._listen(descriptor)
            self.serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _compile(self, compilers: "Compilers", request: protocol.Compile) -> protocol.Done:
        _set_limit(resource.RLIMIT_AS, _memory()[0] + request.memory_bytes)
        try:
            with open(protocol.ir_path(self._scratch, os.getpid()), "wb", buffering=0) as kept:
                result = compilers.compile(request.job, partial(keep_ir, kept))
        except MemoryError:
            result = None
        finally:
            _set_limit(resource.RLIMIT_AS, None)
        if result is None:
            return protocol.Done(out_of_memory("MemoryError", request.memory_bytes))
        native = read_log(protocol.log_paths(self._scratch, os.getpid())[0])
        if isinstance(result, Failed):
            return protocol.Done(explain(result, native, request.memory_bytes))
        if error := unreported_error(native):
            return protocol.Done(error)
        needs_restart = _memory()[1] - self._resident > _RESTART_BYTES
        if isinstance(result, Unchanged):
            assert request.job.earlier is not None
            return protocol.Done(request.job.earlier.built, b"", request.job.earlier.ir, False, needs_restart)
        outcome = check_object(result, request.job.specialization, compilers.target)
        if isinstance(outcome, Failed):
            return protocol.Done(outcome)
        return protocol.Done(outcome, result.code, result.ir, result.ran_back_end, needs_restart)


def _capture_output(scratch: str) -> None:
    """Descriptor 2 is left to native code, so that what a kernel prints is never taken for an error."""
    for descriptor, path in zip((2, 1), protocol.log_paths(scratch, os.getpid()), strict=True):
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(opened, descriptor)
        os.close(opened)
    raw = io.FileIO(1, "a", closefd=False)
    sys.stdout = sys.stderr = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def _memory() -> tuple[int, int]:
    """This process's address space and resident set, in bytes."""
    with open("/proc/self/statm") as file:
        size, resident = file.read().split()[:2]
    return int(size) * resource.getpagesize(), int(resident) * resource.getpagesize()


def _set_limit(kind: int, soft: int | None) -> None:
    hard = resource.getrlimit(kind)[1]
    allowed = soft is not None and (hard == resource.RLIM_INFINITY or soft < hard)
    resource.setrlimit(kind, (soft if allowed and soft is not None else hard, hard))


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), *[ctypes.c_ulong(0)] * 3)


def _end_descendants() -> None:
    import psutil

    # Orphans become our children, so this reaches even those that left their process group.
    while children := psutil.Process().children():
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
        for child in children:
            os.waitpid(child.pid, 0)
