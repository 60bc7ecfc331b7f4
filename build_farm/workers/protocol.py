"""The messages between the coordinator and its processes: one request, one reply, as JSON over a socket."""

import socket
import struct
import time
from collections.abc import Sequence
from typing import Generic, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from build_farm.model.errors import Code
from build_farm.model.manifest import CallEntry, CaptureEntry, Entry, Manifest
from build_farm.model.targets import Target, filled
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Binding, Job
from build_farm.toolchains.registry import toolchains_for

Env: TypeAlias = tuple[tuple[str, str], ...]

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")


class Site(Struct, frozen=True):
    """What a process is set up for: one target, since libraries remember it at import, and one entry's imports."""

    env: Env
    folder: str
    python_path: tuple[str, ...]
    target: Target
    toolchains: tuple[str, ...]
    # These are imported in this order: the set-up modules, torch for a trace, and the entry's own module.
    setup: tuple[str, ...] = ()
    traces: bool = False
    module: str = ""
    native_ops: tuple[str, ...] = ()
    # Where this machine has an external compiler: see `Pool.located`.
    tools: str = ""


def site_for(manifest: Manifest, entry: Entry, target: Target) -> Site:
    env = tuple(sorted((name, filled(text, target)) for name, text in entry.env.items()))
    setup = tuple(setting.value for setting in entry.setup)
    toolchains = toolchains_for("source" if entry.cpp else entry.kind, target.backend)
    if isinstance(entry, CaptureEntry):  # Its function may launch any toolchain's kernels, which must be intercepted.
        toolchains += toolchains_for("call", target.backend)
    where = (env, manifest.folder, manifest.python_path, target, toolchains)
    return Site(*where, setup, isinstance(entry, CallEntry | CaptureEntry), entry.module, entry.native_ops)


class Preload(Struct, tag=True):
    """Import these toolchains' compilers."""

    toolchains: tuple[str, ...]


class Fork(Struct, tag=True):
    """Answered with the child's pid. The message carries the child's socket, and its two logs."""


class Reap(Struct, tag=True):
    """Answered with the child's exit code, negative for a signal."""

    pid: int


class Enter(Struct, tag=True):
    site: Site


class Import(Struct, tag=True):
    module: str


class Used(Struct, tag=True):
    """Answered with UsedInputs."""


class Expand(Struct, tag=True):
    entry: Entry


class Discover(Struct, tag=True):
    """Answered with the kernels of this module, package or file."""

    place: str


class TraceCalls(Struct, tag=True):
    entry: CallEntry
    start: int
    stop: int
    with_inputs: bool = True


class FrontEnd(Struct, tag=True):
    """Answered with FrontEndResult."""

    job: Job
    memory_bytes: int


class BackEnd(Struct, tag=True):
    """Finish the last job. Answered with its JobResult."""


Request: TypeAlias = Preload | Fork | Reap | Enter | Import | Used | Expand | Discover | TraceCalls | FrontEnd | BackEnd


class Reply(Struct, Generic[T]):
    value: T | None = None
    # The arguments of a NotImportableError.
    error: tuple[str, str, Code, str, str] | None = None


class FrontEndResult(Struct):
    ir_digest: str
    failure: Failed | None
    # As a JobResult's.
    inputs: dict[str, str] | None


class UsedInputs(Struct):
    """Each input so far, and their states if all are files."""

    items: list[str]
    states: dict[str, str] | None


class Expansion(Struct):
    bindings: Sequence[Binding]
    # The state of each file that it depends on; None if it depends on more than files.
    inputs: dict[str, str] | None


def send(channel: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    data = msgspec.json.encode(message)
    socket.send_fds(channel, [_LENGTH.pack(len(data))], descriptors)
    channel.sendall(data)


def receive(channel: socket.socket, timeout: float | None = None) -> tuple[bytearray, list[int]]:
    """Raises EOFError once the other side is gone, and TimeoutError."""
    deadline = None if timeout is None else time.monotonic() + timeout
    channel.settimeout(timeout)
    head, descriptors, _, _ = socket.recv_fds(channel, _LENGTH.size, 3)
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
