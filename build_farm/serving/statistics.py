"""How each kernel's launches were served, for Python and for Prometheus."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from msgspec import Struct

from build_farm.runtime.locks import ForkSafeLock

_registering = ForkSafeLock()


class Counts(Struct):
    """Launches and warm-ups, by how they were served."""

    hits: int = 0
    inexact_hits: int = 0
    misses: int = 0
    allowed: int = 0


class KernelCounts(Counts):
    # To read, verify and load its code objects.
    load_seconds: float = 0.0


class Statistics:
    def __init__(self) -> None:
        self.is_exported = False
        self._by_kernel: dict[str, dict[str, Any]] = {}

    def by_kernel(self) -> dict[str, KernelCounts]:
        return {kernel: KernelCounts(**values) for kernel, values in sorted(self._by_kernel.items())}

    def total(self) -> Counts:
        kernels = self.by_kernel().values()
        return Counts(*(sum(getattr(counts, field) for counts in kernels) for field in Counts.__struct_fields__))

    def counter(self, kernel: str, field: str) -> Callable[..., None]:
        """Return a function that adds to one field of a kernel's counts. A launch keeps it, to save a lookup."""
        values = self._by_kernel.setdefault(kernel, {})
        values.setdefault(field, 0)
        export = _metric(kernel, field).inc if self.is_exported else None

        def add(amount: float = 1) -> None:
            values[field] += amount
            if export:
                export(amount)

        return add

    @contextmanager
    def loading(self, kernel: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.counter(kernel, "load_seconds")(time.perf_counter() - started)


def _metric(kernel: str, field: str) -> Any:
    with _registering:  # prometheus_client refuses a second metric of a name.
        launches, load_seconds = _families()
    return load_seconds.labels(kernel) if field == "load_seconds" else launches.labels(kernel, field)


@cache
def _families() -> tuple[Any, Any]:
    # Not before the first launch: the import reads PROMETHEUS_MULTIPROC_DIR, which a server sets while it starts.
    from prometheus_client import Counter

    return (
        Counter("build_farm_launches", "Launches and warm-ups, by how they were served.", ["kernel", "result"]),
        Counter("build_farm_load_seconds", "Time spent reading, verifying and loading code objects.", ["kernel"]),
    )
