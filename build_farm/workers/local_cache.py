"""What this machine remembers between builds, so that one with little to do starts no compiler.

It holds this machine's paths, so it lies in the user's cache folder and not in a store. Losing it costs time only.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.machinery import PathFinder
from typing import Generic, TypeVar

import msgspec
import zstandard
from msgspec import Struct

from build_farm.model.errors import StoreError
from build_farm.model.manifest import CallEntry, Entry
from build_farm.store.backends.directory import Directory
from build_farm.toolchains.base import Binding, Installation, PreviousResult
from build_farm.trace.results import Trace
from build_farm.workers import protocol
from build_farm.workers.dependencies import state_of
from build_farm.workers.processes import module_path

T = TypeVar("T")

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_MOST_EARLIER = 50_000


class _Stamped(Struct, Generic[T]):
    """A value that holds while its key is the same, and each of its inputs is in this state."""

    key: str
    inputs: dict[str, str]
    value: T


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "build-farm")


class LocalCache:
    def __init__(self) -> None:
        self._files = Directory(cache_folder())
        self._state = cache(state_of)
        self._stamp = cache(_stamp)
        # Our modules and the compilers' are among the inputs of all that is kept, so no version number is needed.
        self._machine = (sys.version, module_path(), _OURS)

    def installation(self, env: protocol.Env, toolchain: str) -> Installation | None:
        name, key = self._installation_place(env, toolchain)
        return self._recall(name, key, Installation) if key else None

    def keep_installation(self, env: protocol.Env, toolchain: str, installation: Installation) -> None:
        """Its files are taken to be as they were when it was first asked for."""
        name, key = self._installation_place(env, toolchain)
        if key:
            self._write(name, _Stamped(key, {}, installation))

    def trace(self, site: protocol.Site, entry: CallEntry, beside: Sequence[Entry]) -> Trace | None:
        """`beside` are all the entries that the site imports, in order."""
        return self._recall(*self._trace_place(site, entry, beside), Trace)

    def keep_trace(self, site: protocol.Site, entry: CallEntry, beside: Sequence[Entry], trace: Trace) -> None:
        if trace.inputs and not trace.failures:
            name, key = self._trace_place(site, entry, beside)
            self._write(name, _Stamped(key, trace.inputs, msgspec.structs.replace(trace, inputs=None)))

    def bindings(self, site: protocol.Site, entry: Entry, beside: Sequence[Entry]) -> list[Binding] | None:
        return self._recall(*self._bindings_place(site, entry, beside), list[Binding])

    def keep_bindings(self, site: protocol.Site, entry: Entry, beside: Sequence[Entry], bound: protocol.Bound) -> None:
        if bound.inputs and not any(binding.problems for binding in bound.bindings):
            name, key = self._bindings_place(site, entry, beside)
            self._write(name, _Stamped(key, bound.inputs, bound.bindings))

    def earlier(self, lineage: str) -> dict[str, PreviousResult]:
        """What each job of a kernel last came to, whatever the kernel's source was then."""
        return self._read(f"earlier/{_hash(lineage)}", dict[str, PreviousResult]) or {}

    def keep_earlier(self, lineage: str, jobs: Mapping[str, PreviousResult]) -> None:
        old = [(job, item) for job, item in self.earlier(lineage).items() if job not in jobs]
        self._write(f"earlier/{_hash(lineage)}", dict(old[-_MOST_EARLIER:]) | dict(jobs))

    def seconds(self) -> dict[str, float]:
        """The mean time of a compile, by `TARGET KERNEL`."""
        return self._read("seconds", dict[str, float]) or {}

    def keep_seconds(self, seconds: Mapping[str, float]) -> None:
        if seconds:
            self._write("seconds", self.seconds() | dict(seconds))

    def _installation_place(self, env: protocol.Env, toolchain: str) -> tuple[str, str | None]:
        packages = ["triton", *(["flydsl"] if toolchain == "flydsl" else [])]
        specs = (PathFinder.find_spec(package, self._machine[1]) for package in packages)
        folders = [os.path.dirname(spec.origin) if spec and spec.origin else "" for spec in specs]
        # Such a variable swaps in a tool from elsewhere, and a package that is on no path has a finder of its own.
        is_plain = all(folders) and not any(name.endswith("_PATH") for name, _ in env)
        key = _hash(list(map(self._stamp, [*folders, _OURS]))) if is_plain else None
        return f"installations/{_hash(self._machine, env, toolchain)}", key

    def _trace_place(self, site: protocol.Site, entry: CallEntry, beside: Sequence[Entry]) -> tuple[str, str]:
        return f"traces/{_hash(self._machine, site, entry.kernel, entry.call, entry.fallbacks)}", _imports(beside)

    def _bindings_place(self, site: protocol.Site, entry: Entry, beside: Sequence[Entry]) -> tuple[str, str]:
        name = f"bindings/{_hash(self._machine, site, entry.at.file, entry.name, entry.kernel)}"
        return name, _hash(entry, _imports(beside))

    def _recall(self, name: str, key: str, kind: type[T]) -> T | None:
        found = self._read(name, _Stamped[msgspec.Raw])
        if found and found.key == key and all(self._state(item) == state for item, state in found.inputs.items()):
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(found.value, type=kind)
        return None

    def _read(self, name: str, kind: type[T]) -> T | None:
        with contextlib.suppress(StoreError, zstandard.ZstdError, msgspec.DecodeError):
            if data := self._files.read(name):
                return msgspec.json.decode(zstandard.decompress(data), type=kind)
        return None

    def _write(self, name: str, value: object) -> None:
        data = zstandard.ZstdCompressor(write_checksum=True).compress(msgspec.json.encode(value))
        with contextlib.suppress(StoreError):
            self._files.write(name, data, durable=False)


def _imports(entries: Sequence[Entry]) -> str:
    return _hash(list(dict.fromkeys(entry.kernel.rpartition(":")[0] for entry in entries)))


def _hash(*values: object) -> str:
    # Not the canonical encoding, which sorts keys: the order of shape variables numbers a trace's points.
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
