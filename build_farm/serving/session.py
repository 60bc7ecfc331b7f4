"""What is active in this process: the releases, the policy, and the counts. It knows no compiler."""

import contextlib
import os
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from build_farm.model.errors import WrongDeviceError
from build_farm.model.recording import Line, Occurrence
from build_farm.model.release import Shard, ShardRef, Variant
from build_farm.model.targets import Backend, target_name
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.devices import Context
from build_farm.serving.policy import RECORD_INTACT, Policy
from build_farm.serving.statistics import Statistics

if TYPE_CHECKING:
    from build_farm.serving.server import Servers


class Session:
    def __init__(self) -> None:
        self.policy = Policy()
        self.catalogs: tuple[Catalog, ...] = ()
        self.statistics = Statistics()
        self.servers: Servers = {}
        self._probed = ""
        self._preloaded: set[object] = set()
        self._reported: set[tuple[str, str]] = set()

    @cached_property
    def context(self) -> Context:
        """Reading this starts the driver."""
        return self.catalogs[0].context if len(self.catalogs) == 1 else Context(self._backends())

    def _backends(self) -> set[Backend]:
        return {target.backend for catalog in self.catalogs for target in catalog.root.targets}

    def target(self, *, may_start: bool) -> str:
        """The current GPU's target, also where the driver was started before a fork, and so cannot be used."""
        if may_start or "context" in vars(self):
            with contextlib.suppress(RuntimeError, AssertionError):  # torch raises both.
                return self.context.target(self.context.device())
        if not self._probed:
            from build_farm.runtime.drivers.probe import first_architecture

            self._probed = target_name(first_architecture(self._backends()))
        return self._probed

    def shards_for(self, device: int) -> list[tuple[Catalog, ShardRef]]:
        """Return every release's shards, the latest release first. Raises WrongDeviceError if none is for this GPU."""
        shards, errors = [], []
        for catalog in reversed(self.catalogs):
            try:
                shards += [(catalog, ref) for ref in catalog.shards_for(device)]
            except WrongDeviceError as error:
                errors.append(str(error))
        if errors and not shards:
            raise WrongDeviceError(" ".join(errors))
        return shards

    def preload(self, device: int) -> int:
        catalogs = {catalog for catalog, _ in self.shards_for(device)}
        return sum(catalog.preload(device, self.load_host, self.statistics.loading) for catalog in catalogs)

    def load_host(self, catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
        server = self.servers.get(shard.kernel.toolchain)
        return server is not None and server.preload(catalog, shard, variant, device)

    def preload_once(self, device: int) -> None:
        if (device, self.catalogs) not in self._preloaded:
            self.preload(device)
            self._preloaded.add((device, self.catalogs))

    def record(self, line: Line | None) -> None:
        if self.policy.record and line and self._is_new(self.policy.record, line):
            self._append(self.policy.record, line)

    def log_miss(self, line: Line | None, explanation: str = "", *, shapes: Mapping[str, str] = {}) -> None:
        """Add a line to the miss log. For a miss that compiles, also warn once with its `explanation`."""
        if self.policy.miss_log and line and self._is_new(self.policy.miss_log, line):
            self._append(self.policy.miss_log, replace(line, seen=_occurrence(shapes)))
        if explanation and self._is_new("log", line):
            remedy = f"\nOr add this line to a recording:\n{line}" if line and not line.unservable else ""
            _warn(f"compiling, because {explanation}{remedy}")

    def warn_once(self, message: str) -> None:
        if self._is_new(message, None):
            _warn(message)

    def record_source(self, path: str, content: str | bytes) -> None:
        from build_farm.serving.recorder import add_source

        try:
            add_source(self.policy.record, path, content)
        except OSError as error:
            self._lost(self.policy.record, f"cannot write {error.filename} ({error.strerror})")

    def _append(self, path: str, line: Line) -> None:
        from build_farm.serving.recorder import recorder_of

        try:
            recorder_of(path).add([line])
        except OSError as error:
            self._lost(path, f"cannot write {path} ({error.strerror}), so this line is lost:\n{line}")

    def _lost(self, path: str, message: str) -> None:
        _warn(message)
        if path == self.policy.record and (intact := os.environ.get(RECORD_INTACT)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(intact)

    def _is_new(self, destination: str, line: Line | None) -> bool:
        key = (destination, str(line))
        if key in self._reported:
            return False
        self._reported.add(key)
        return True


def _occurrence(shapes: Mapping[str, str]) -> Occurrence:
    from build_farm.trace.branches import call_site

    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return Occurrence(now, os.uname().nodename, os.getpid(), call_site(), dict(shapes))


def _warn(message: str) -> None:
    import logging

    logging.getLogger("build_farm").warning("build-farm: %s", message)


SESSION = Session()
