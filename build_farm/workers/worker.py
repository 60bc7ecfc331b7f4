"""The program that every build process runs.

A zygote imports the compilers once. A template, forked from it, emulates one target and imports an entry's
modules. A worker, forked from a template, expands, traces or compiles. All three serve requests in the same loop.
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
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from build_farm.model.errors import NotImportableError
from build_farm.model.variants import Built, Failed
from build_farm.toolchains.base import Ir, Job, JobResult
from build_farm.toolchains.common.imports import import_module, use_sources
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers import protocol
from build_farm.workers.checks import check_object
from build_farm.workers.compilers import Compilers
from build_farm.workers.dependencies import Inputs
from build_farm.workers.diagnosis import explain, keep_ir, out_of_memory, read_log, unreported_error

T = TypeVar("T")

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_STACK_BYTES = 8 * 2**20
_MAX_FILE_BYTES = 4 * 2**30
_RESTART_BYTES = 256 * 2**20


def main(descriptor: int, scratch: str) -> NoReturn:
    # Descriptor 2 is left to native code, so that what a kernel prints is never taken for an error.
    raw = io.FileIO(1, "a", closefd=False)
    sys.stdout = sys.stderr = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
    # Whether deep recursion in LLVM overflows must not depend on the shell's ulimit.
    _set_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _set_limit(resource.RLIMIT_CORE, 0)
    # A log that outgrows this would lose its end, so the process dies instead.
    _set_limit(resource.RLIMIT_FSIZE, _MAX_FILE_BYTES)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    faulthandler.enable(1)
    _Server(descriptor, scratch).serve()
    # The coordinator has gone, perhaps by SIGKILL, so cleaning up falls to us.
    _end_descendants()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


class _Server:
    # Both are set by `Enter`.
    _compilers: Compilers
    _inputs: Inputs
    # The job between its two steps, with its memory cap.
    _started: tuple[Job, Ir, int]

    def __init__(self, descriptor: int, scratch: str) -> None:
        self._scratch = scratch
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
            request = decoder.decode(data)
            for output in () if isinstance(request, protocol.BackEnd) else (1, 2):
                os.ftruncate(output, 0)
            try:
                reply = protocol.Reply(self._answer(request, descriptors))
            except NotImportableError as error:
                reply = protocol.Reply(error=(str(error), error.remedy, error.code, error.module, error.log))
            with contextlib.suppress(ConnectionError):
                protocol.send(self._channel, reply)

    def _answer(self, request: protocol.Request, descriptors: list[int]) -> object:
        match request:
            case protocol.Preload(toolchains):
                with _no_collections():
                    for name in toolchains:
                        toolchain_named(name).compiler()
            case protocol.Fork():
                return self._fork(*descriptors)
            case protocol.Reap(pid):
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            case protocol.Enter(site):
                self._inputs = Inputs(self._scratch)
                use_sources(site.folder, site.python_path)
                self._compilers = Compilers(site)
                for compiler in self._compilers.by_name.values():
                    compiler.watch = self._inputs
            case protocol.Import(module):
                with _no_collections():
                    import_module(module)
                self._inputs.seen()  # Once here, and not in each process that is forked from this one.
            case protocol.Used():
                return protocol.UsedInputs(self._inputs.used(), self._inputs.seen())
            case protocol.Expand(entry):
                return protocol.Expansion(self._compilers.expand(entry), self._inputs.seen())
            case protocol.Discover(place):
                return next(filter(None, (compiler.discover(place) for compiler in self._compilers.by_name.values())))
            case protocol.TraceCalls(entry, start, stop):
                trace = self._compilers.trace(entry, range(start, stop))
                trace.inputs = self._inputs.seen() if request.with_inputs else None
                return trace
            case protocol.FrontEnd(job, memory_bytes):
                ir = self._step(partial(self._compilers.by_name[job.toolchain].front_end, job, keep_ir), memory_bytes)
                if isinstance(ir, Failed):
                    return protocol.FrontEndResult("", ir, self._inputs.newly_seen())
                self._started = job, ir, memory_bytes
                return protocol.FrontEndResult(ir.digest, None, self._inputs.newly_seen())
            case protocol.BackEnd():
                with self._inputs.running_compiler():
                    result = self._back_end(*self._started)
                del self._started
                return replace(result, needs_restart=_memory()[1] - self._resident > _RESTART_BYTES)
        return None

    def _fork(self, channel: int, *logs: int) -> int:
        gc.freeze()  # So that the child's collections neither scan nor copy what it inherits.
        if pid := os.fork():
            for descriptor in (channel, *logs):
                os.close(descriptor)
            return pid
        try:
            self._channel.close()
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for log, output in zip(logs, (2, 1), strict=True):
                os.dup2(log, output)
                os.close(log)
            self._listen(channel)
            self.serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _back_end(self, job: Job, ir: Ir, memory_bytes: int) -> JobResult:
        output = self._step((job.mode == "reference" and ir.reference) or ir.compile, memory_bytes)
        if isinstance(output, Failed):
            return JobResult(output, ran_back_end=True)
        outcome = check_object(output, job.specialization, self._compilers.target)
        code, files = (output.code, output.files) if isinstance(outcome, Built) else (b"", ())
        return JobResult(outcome, code, ran_back_end=output.ran_back_end, files=files)

    def _step(self, run: Callable[[], T | Failed], memory_bytes: int) -> T | Failed:
        """Run one step of a compile under the memory cap, and check what it printed."""
        _set_limit(resource.RLIMIT_AS, _memory()[0] + memory_bytes)
        try:
            output = run()
        except MemoryError:
            return out_of_memory("MemoryError", memory_bytes)
        finally:
            _set_limit(resource.RLIMIT_AS, None)
        if isinstance(output, Failed):
            return explain(output, read_log(2), memory_bytes)
        return unreported_error(read_log(2)) or output


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """An import leaves little garbage, and looking for it would take a fifth of torch's import."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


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
