"""What is active in this process: the releases, the policy, and the counts. It knows no compiler."""

import contextlib
import os
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from build_farm.model.errors import WrongDeviceError
from build_farm.model.recording import Line
from build_farm.model.release import Shard, ShardRef, Variant
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.devices import Context
from build_farm.runtime.drivers.libraries import find_driver
from build_farm.serving.policy import RECORD_INTACT, Policy

if TYPE_CHECKING:
    from build_farm.serving.server import Servers


class Counts(Struct):
    """Launches and warm-ups, by how they were served."""

    hits: int = 0
    inexact_hits: int = 0
    misses: int = 0
    allowed: int = 0

    def add(self, counter: str) -> None:
        setattr(self, counter, getattr(self, counter) + 1)


class Session:
    def __init__(self) -> None:
        self.policy = Policy()
        self.catalogs: tuple[Catalog, ...] = ()
        self.counts = Counts()
        self.servers: Servers = {}
        self._preloaded: set[object] = set()
        self._reported: set[tuple[str, str]] = set()

    @cached_property
    def context(self) -> Context:
        backends = {target.backend for catalog in self.catalogs for target in catalog.root.targets}
        return self.catalogs[0].context if len(self.catalogs) == 1 else Context(find_driver(backends))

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
        return sum(catalog.preload(device, self.load_host) for catalog in catalogs)

    def load_host(self, catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
        server = self.servers.get(shard.kernel.toolchain)
        return server is not None and server.preload(catalog, shard, variant, device)

    def preload_once(self, device: int) -> None:
        if (device, self.catalogs) not in self._preloaded:
            self.preload(device)
            self._preloaded.add((device, self.catalogs))

    def record(self, line: Line | None) -> None:
        self._append(self.policy.record, line)

    def log_miss(self, line: Line | None, explanation: str = "") -> None:
        """Add a line to the miss log. For a miss that compiles, also warn once with its `explanation`."""
        self._append(self.policy.miss_log, line)
        if explanation and self._is_new("log", line):
            _warn(f"compiling, because {explanation}\nOr add this line to a recording:\n{line}")

    def warn_once(self, message: str) -> None:
        if self._is_new(message, None):
            _warn(message)

    def record_source(self, path: str, text: str) -> None:
        from build_farm.serving.recorder import add_source

        try:
            add_source(self.policy.record, path, text)
        except OSError as error:
            self._lost(self.policy.record, f"cannot write {error.filename} ({error.strerror})")

    def _append(self, path: str, line: Line | None) -> None:
        if path and line and self._is_new(path, line):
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


def _warn(message: str) -> None:
    import logging

    logging.getLogger("build_farm").warning("build-farm: %s", message)


SESSION = Session()
