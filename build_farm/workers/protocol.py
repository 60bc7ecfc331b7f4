"""The messages between the coordinator and its processes: one request, one reply, as JSON over a socket."""

import socket
import struct
import time
from collections.abc import Sequence
from typing import TypeAlias

import msgspec
from msgspec import Struct

from build_farm.model.errors import Problem
from build_farm.model.manifest import CallEntry, Entry, Manifest, PrebuiltEntry
from build_farm.model.targets import Target, filled
from build_farm.model.variants import Built, Failed
from build_farm.toolchains.base import Binding, Job

Env: TypeAlias = tuple[tuple[str, str], ...]

_LENGTH = struct.Struct("<Q")


class Site(Struct, frozen=True):
    """What a process is set up for. Libraries remember the architecture at import, so it has one target."""

    env: Env
    folder: str
    python_path: tuple[str, ...]
    target: Target
    # Where it traces: the modules that it imports, any of which may change what another's host code does.
    traced_modules: tuple[str, ...]
    setup: tuple[str, ...] = ()


def site_for(manifest: Manifest, entry: Entry, target: Target) -> Site:
    entries = manifest.entries if any(isinstance(other, CallEntry) for other in manifest.entries) else ()
    modules = tuple(
        sorted({other.kernel.rpartition(":")[0] for other in entries if not isinstance(other, PrebuiltEntry)})
    )
    env = tuple(sorted((name, filled(text, target)) for name, text in entry.env.items()))
    setup = tuple(setting.value for setting in entry.setup)
    return Site(env, manifest.folder, manifest.python_path, target, modules, setup)


class Ready(Struct, tag=True):
    """Answered, with None, once the process has started."""


class Fork(Struct, tag=True):
    """Answered with the child's pid. The child serves the socket that comes with this message."""


class Reap(Struct, tag=True):
    """Answered with the child's exit code, negative for a signal."""

    pid: int


class Enter(Struct, tag=True):
    site: Site


class Used(Struct, tag=True):
    """Answered with each input so far."""


class Load(Struct, tag=True):
    entry: Entry


class Bind(Struct, tag=True):
    entry: Entry


class Discover(Struct, tag=True):
    """Answered with the kernels of this module, package or file."""

    place: str


class TraceCalls(Struct, tag=True):
    entry: CallEntry
    start: int
    stop: int
    with_inputs: bool = True


class Compile(Struct, tag=True):
    job: Job
    memory_bytes: int


Request: TypeAlias = Ready | Fork | Reap | Enter | Used | Load | Bind | Discover | TraceCalls | Compile


class Loaded(Struct):
    problem: Problem | None


class Bound(Struct):
    bindings: Sequence[Binding]
    # As a trace's.
    inputs: dict[str, str] | None


class Done(Struct):
    outcome: Built | Failed
    # Empty where the outcome is the job's earlier one.
    code: bytes = b""
    ir: str = ""
    ran_back_end: bool = True
    # The worker has grown, and a fresh one should take its place.
    needs_restart: bool = False


def log_paths(scratch: str, pid: int) -> tuple[str, str]:
    """Where a process's descriptor 2 goes, and where all that its Python code prints goes."""
    return f"{scratch}/{pid}.native", f"{scratch}/{pid}.python"


def ir_path(scratch: str, pid: int) -> str:
    return f"{scratch}/{pid}.ir"


def send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    data = msgspec.json.encode(message)
    socket.send_fds(channel, [_LENGTH.pack(len(data))], descriptors)
    channel.sendall(data)


def receive(channel: socket.socket, timeout: float | None = None) -> tuple[bytearray, list[int]]:
    """Raises EOFError once the other side is gone, and TimeoutError."""
    deadline = None if timeout is None else time.monotonic() + timeout
    channel.settimeout(timeout)
    head, descriptors, _, _ = socket.recv_fds(channel, _LENGTH.size, 1)
    if len(head) < _LENGTH.size:
        raise EOFError
    data = bytearray(_LENGTH.unpack(head)[0])
    rest = memoryview(data)
    while rest:
        channel.settimeout(deadline and max(deadline - time.monotonic(), 1.0))
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data, descriptors
