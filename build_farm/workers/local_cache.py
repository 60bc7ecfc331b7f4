"""The local cache: what lets a build with little to do start no compiler.

It holds this machine's paths, so it lies in the user's cache folder and not in a store. Losing it costs time only.
"""

import contextlib
import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from glob import glob
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

import msgspec
import zstandard
from msgspec import Struct

from build_farm.model.errors import StoreError, UsageError
from build_farm.model.manifest import CallEntry, Entry, OpEntry
from build_farm.store.backends.directory import Directory
from build_farm.toolchains.base import Binding, Installation, JobResult
from build_farm.toolchains.common.packages import folder_of
from build_farm.toolchains.spec import ToolchainSpec
from build_farm.trace.results import Trace
from build_farm.workers import protocol
from build_farm.workers.dependencies import state_of
from build_farm.workers.machine import module_path

T = TypeVar("T")

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_MOST_HISTORY = 50_000
_LIMIT_VARIABLE, _DEFAULT_LIMIT_MIB = "BUILD_FARM_LOCAL_CACHE_MIB", 512
# Only these are ever removed. `logs` holds those of builds into a remote store.
_CONTENTS = (
    "installations/*",
    "receipts/*",
    "verified/*",
    "history/*",
    "traces/*",
    "bindings/*",
    "logs/*",
    "tmp/*",
    "probes",
    "seconds",
)


class _Stamped(Struct, Generic[T]):
    """A value that holds while its key is the same, and each of its inputs is in this state."""

    key: str
    inputs: dict[str, str]
    value: T


class Verified(Struct):
    """Cached outcomes whose IR the front end gave while its inputs were in these states."""

    # None once a job has depended on more than files, or two jobs have seen one file in two states.
    inputs: dict[str, str] | None
    outcomes: set[str]

    def add(self, outcome: str, inputs: dict[str, str] | None) -> None:
        known = self.inputs
        if known is None or inputs is None or any(known.setdefault(item, now) != now for item, now in inputs.items()):
            self.inputs = None
        self.outcomes.add(outcome)


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "build-farm")


def tool_variables(env: protocol.Env) -> protocol.Env:
    """Those of a manifest's `env` that may choose a compiler's tools. The others may be secret."""
    return tuple((name, value) for name, value in env if name == "PATH" or name.endswith("_PATH"))


def _size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE, "").strip() or str(_DEFAULT_LIMIT_MIB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise UsageError(f"invalid {_LIMIT_VARIABLE} {text!r}: give a number of MiB, such as {_DEFAULT_LIMIT_MIB}.")
    return int(float(text) * 2**20)


class LocalCache:
    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._files = Directory(cache_folder())
        self._limit, self._opened = _size_limit(), time.time()
        # Each input's state when this build first asked.
        self.state = cache(state_of)
        self._stamp = cache(_stamp)
        # Our modules and the compilers' are among the inputs of all that is kept, so no version number is needed.
        self._machine = (sys.version, module_path(), OUR_FOLDER)

    def installation(self, env: protocol.Env, spec: ToolchainSpec) -> Installation:
        """Hashing a compiler takes long, so it is done again only if one of its files has changed."""
        env = tool_variables(env)
        name = f"installations/{_hash(self._machine, env, spec.name, spec.locate(dict(env)))}"
        key = _hash([self._stamp(str(folder)) for folder in (*map(folder_of, spec.packages), OUR_FOLDER)])
        # Such a variable swaps in a tool from elsewhere.
        is_swapped = not spec.is_external and any(variable.endswith("_PATH") for variable, _ in env)
        if not is_swapped and (loaded := self._load(name, key, Installation)):
            return loaded[0]
        installation = spec.installation(dict(env))
        inputs = {f"times:{file}": self.state(f"times:{file}") for file in installation.files}
        self._write(name, _Stamped(key, inputs, installation))
        return installation

    def expansion(self, site: protocol.Site, entry: Entry) -> tuple[list[Binding] | Trace, dict[str, str]] | None:
        """An entry's trace or bindings and their inputs, if no file that they depend on has changed."""
        return self._load(*self._expansion_place(site, entry), list[Binding] | Trace)  # type: ignore[arg-type]

    def keep_expansion(
        self, site: protocol.Site, entry: Entry, expansion: Sequence[Binding] | Trace, inputs: dict[str, str] | None
    ) -> None:
        if inputs:
            name, key = self._expansion_place(site, entry)
            self._write(name, _Stamped(key, inputs, expansion))

    def receipt(self, place: object, kind: type[T]) -> T | None:
        """What a build left at this place, if it ran this same code."""
        stamped = self._read(f"receipts/{_hash(self._machine, place)}", _Stamped[msgspec.Raw], msgspec.msgpack)
        if stamped and stamped.key == self._stamp(OUR_FOLDER):
            return msgspec.msgpack.decode(stamped.value, type=kind)
        return None

    def keep_receipt(self, place: object, receipt: object) -> None:
        """Store a receipt as MessagePack, which is faster than JSON for bytes. One with a huge integer is not kept."""
        stamped = _Stamped(self._stamp(OUR_FOLDER), {}, receipt)
        with contextlib.suppress(OverflowError):
            self._write(f"receipts/{_hash(self._machine, place)}", stamped, msgspec.msgpack)

    def verified(self, scope: str) -> Verified:
        """The outcomes that the front end has confirmed in this scope, if none of its inputs has changed since."""
        stamped = self._read(f"verified/{_hash(self._machine, scope)}", _Stamped[set[str]])
        return Verified(stamped.inputs, stamped.value) if stamped and self._is_current(stamped) else Verified({}, set())

    def keep_verified(self, scope: str, verified: Verified) -> None:
        if verified.inputs:
            self._write(f"verified/{_hash(self._machine, scope)}", _Stamped("", verified.inputs, verified.outcomes))

    def history(self, lineage: str) -> dict[str, JobResult]:
        """The last result of each job of a kernel, whatever the kernel's source was then."""
        return self._read(f"history/{_hash(lineage)}", dict[str, JobResult]) or {}

    def keep_history(self, lineage: str, jobs: Mapping[str, JobResult]) -> None:
        old = [(job, result) for job, result in self.history(lineage).items() if job not in jobs]
        self._write(f"history/{_hash(lineage)}", dict(old[-_MOST_HISTORY:]) | dict(jobs))

    def probes(self) -> dict[str, bool]:
        """Whether the front end accepted a job, for `plan`'s advice."""
        return self._read("probes", dict[str, bool]) or {}

    def keep_probes(self, probes: Mapping[str, bool]) -> None:
        self._write("probes", dict([*self.probes().items(), *probes.items()][-_MOST_HISTORY:]))

    def seconds(self) -> dict[str, float]:
        """The mean time of a compile, by `TARGET KERNEL`."""
        return self._read("seconds", dict[str, float]) or {}

    def keep_seconds(self, seconds: Mapping[str, float]) -> None:
        if seconds:
            self._write("seconds", self.seconds() | dict(seconds))

    def trim(self) -> None:
        """Remove the least recently used files until the cache fits its limit. This run's logs stay, to be read."""
        files = []
        for name in (name for pattern in _CONTENTS for name in glob(pattern, root_dir=self._files.address)):
            with contextlib.suppress(OSError):
                status = os.lstat(self._files.path(name))
                files.append((status.st_mtime, name, max(status.st_size, status.st_blocks * 512)))
        excess = sum(size for _, _, size in files) - self._limit
        for used, name, size in sorted(files):
            if excess > 0 and not (name.startswith(("logs/", "tmp/")) and used >= self._opened):
                with contextlib.suppress(StoreError):
                    self._files.delete(name)
                    excess -= size

    def _expansion_place(self, site: protocol.Site, entry: Entry) -> tuple[str, str]:
        if isinstance(entry, CallEntry):
            call = (entry.call, entry.fallbacks, [setting.value for setting in entry.dynamic])
            return f"traces/{_hash(self._machine, site, entry.kernel, call)}", ""
        # The entries of an op, or of a recording, share their name.
        signatures = (
            (entry.op.label, entry.signatures, entry.matrix)
            if isinstance(entry, OpEntry)
            else getattr(entry, "knobs", ())
        )
        name = _hash(self._machine, site, entry.at.file, entry.name, entry.kernel, signatures)
        return f"bindings/{name}", _hash(entry)

    def _load(self, name: str, key: str, kind: type[T]) -> tuple[T, dict[str, str]] | None:
        stamped = self._read(name, _Stamped[msgspec.Raw])
        if stamped and stamped.key == key and self._is_current(stamped):
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(stamped.value, type=kind), stamped.inputs
        return None

    def _is_current(self, stamped: _Stamped[Any]) -> bool:
        return all(self.state(item) == state for item, state in stamped.inputs.items())

    def _read(self, name: str, kind: type[T], codec: ModuleType = msgspec.json) -> T | None:
        with contextlib.suppress(StoreError, zstandard.ZstdError, msgspec.DecodeError):
            if self._enabled and (data := self._files.read(name)):
                with contextlib.suppress(OSError):
                    os.utime(self._files.path(name))  # For `trim`.
                return cast(T, codec.decode(zstandard.decompress(data), type=kind))
        return None

    def _write(self, name: str, value: object, codec: ModuleType = msgspec.json) -> None:
        data = zstandard.ZstdCompressor(write_checksum=True).compress(codec.encode(value))
        with contextlib.suppress(StoreError):
            if self._enabled:
                self._files.write(name, data, durable=False)


def _hash(*values: object) -> str:
    # Not the canonical encoding, which sorts keys: a host function may depend on the order of its arguments.
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()


def _stamp(folder: str) -> str:
    """It changes when any file below `folder` does: a change time cannot be set back."""

    def files(path: str) -> Iterator[tuple[bytes, int, int, int]]:
        with os.scandir(path) as items:
            for item in items:
                if not item.is_dir():
                    status = item.stat()
                    yield os.fsencode(item.path), status.st_size, status.st_ctime_ns, status.st_ino
                elif item.name not in ("__pycache__", "include"):  # No compile reads C headers.
                    yield from files(item.path)

    try:
        return _hash(sorted(files(folder)))
    except OSError:
        return os.urandom(16).hex()
