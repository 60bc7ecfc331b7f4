"""What this machine remembers between builds: traces, and how long kernels took to compile.

It holds this machine's paths, so it lies in the user's cache folder and not in a store. Losing it costs time only.
"""

import contextlib
import os
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
import zstandard

from build_farm.build import protocol
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import StoreError
from build_farm.model.manifest import Entry
from build_farm.store.directory import Directory
from build_farm.toolchains.contract import Installation, Trace
from build_farm.trace.inputs import state_of

T = TypeVar("T")


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "build-farm")


class Memory:
    def __init__(self) -> None:
        self._files = Directory(cache_folder())
        self._state = cache(state_of)

    def trace(self, site: protocol.Site, entry: Entry, installation: Installation) -> Trace | None:
        trace = self._read(self._trace_name(site, entry, installation), Trace)
        inputs = trace.inputs if trace else None
        return trace if inputs and all(self._state(item) == state for item, state in inputs.items()) else None

    def keep_trace(self, site: protocol.Site, entry: Entry, installation: Installation, trace: Trace) -> None:
        if trace.inputs and not trace.troubles:
            self._write(self._trace_name(site, entry, installation), trace)

    def seconds(self) -> dict[str, float]:
        """The mean time of a compile, by `TARGET KERNEL`."""
        return self._read("seconds", dict[str, float]) or {}

    def keep_seconds(self, seconds: Mapping[str, float]) -> None:
        if seconds:
            self._write("seconds", self.seconds() | dict(seconds))

    @staticmethod
    def _trace_name(site: protocol.Site, entry: Entry, installation: Installation) -> str:
        # Our own modules are among a trace's inputs, so a change to them needs no version number here.
        path = [item for item in sys.path[1:] if os.path.isabs(item)]
        # Not canonical: the order of variables numbers the points.
        call = msgspec.json.encode((entry.call, entry.fallbacks)).decode()
        key = fingerprint(site, entry.kernel, call, installation, sys.version, path, str(Path(__file__).parent))
        return f"traces/{hex_of(key)}"

    def _read(self, name: str, kind: type[T]) -> T | None:
        with contextlib.suppress(StoreError, zstandard.ZstdError, msgspec.DecodeError):
            if data := self._files.read(name):
                return msgspec.json.decode(zstandard.decompress(data), type=kind)
        return None

    def _write(self, name: str, value: object) -> None:
        data = zstandard.ZstdCompressor(write_checksum=True).compress(msgspec.json.encode(value))
        with contextlib.suppress(StoreError):
            self._files.write(name, data, durable=False)
