"""What is active in this process: the releases, the policy, and the counts. It knows no compiler."""

from functools import cached_property

from msgspec import Struct

from build_farm.model.errors import WrongDeviceError
from build_farm.model.recording import Line
from build_farm.model.release import ShardRef
from build_farm.model.targets import Backend
from build_farm.runtime.catalog import Catalog, PreloadLauncher
from build_farm.runtime.devices import Context
from build_farm.runtime.drivers.libraries import find_driver
from build_farm.serving.policy import Policy


class Counts(Struct):
    """Launches and warm-ups, by how they were served."""

    hits: int = 0
    inexact_hits: int = 0
    misses: int = 0
    allowed: int = 0


class Session:
    def __init__(self) -> None:
        self.policy = Policy()
        self.catalogs: tuple[Catalog, ...] = ()
        self.counts = Counts()
        self.preload_launcher: PreloadLauncher | None = None
        self._preloaded: set[object] = set()
        self._noted: set[tuple[str, str]] = set()

    @cached_property
    def context(self) -> Context:
        return self.catalogs[0].context if len(self.catalogs) == 1 else Context(find_driver(self._backends()))

    def _backends(self) -> set[Backend]:
        return {target.backend for catalog in self.catalogs for target in catalog.root.targets}

    def shards_for(self, device: int) -> list[tuple[Catalog, ShardRef]]:
        """Those of every release, the latest first. Raises WrongDeviceError if none is for this GPU."""
        found, refusals = [], []
        for catalog in reversed(self.catalogs):
            try:
                found += [(catalog, ref) for ref in catalog.shards_for(device)]
            except WrongDeviceError as refusal:
                refusals.append(str(refusal))
        if refusals and not found:
            raise WrongDeviceError(" ".join(refusals))
        return found

    def preload(self, device: int) -> int:
        catalogs = {catalog for catalog, _ in self.shards_for(device)}
        return sum(catalog.preload(device, self.preload_launcher) for catalog in catalogs)

    def preload_once(self, device: int) -> None:
        if (device, self.catalogs) not in self._preloaded:
            self.preload(device)
            self._preloaded.add((device, self.catalogs))

    def record(self, line: Line) -> None:
        self._append(self.policy.record, line)

    def log_miss(self, line: Line, explanation: str | None) -> None:
        """`explanation` is for a miss that compiles; one that raises explains itself."""
        self._append(self.policy.miss_log, line)
        if explanation and self.catalogs and self._is_new("log", line):
            _warn(f"compiling, because {explanation}\nOr add this line to a recording:\n{line}")

    def _append(self, path: str, line: Line) -> None:
        if path and self._is_new(path, line):
            from build_farm.serving.recorder import add_line

            try:
                add_line(path, line)
            except OSError as error:
                _warn(f"cannot write {path} ({error.strerror}), so it lacks this line:\n{line}")

    def _is_new(self, destination: str, line: Line) -> bool:
        key = (destination, str(line))
        if key in self._noted:
            return False
        self._noted.add(key)
        return True


def _warn(message: str) -> None:
    import logging

    logging.getLogger("build_farm").warning("build-farm: %s", message)


SESSION = Session()
