"""How long each phase of a build took."""

import time

from build_farm.model.results import PlannedVariant, Progress
from build_farm.model.variants import Built, Failed


class Stopwatch:
    """Stands between a build and its caller's `progress`."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._started = time.monotonic()
        self._planned = self._compiled = 0.0

    def planned(self, variants: int, to_compile: int) -> None:
        self._compiled = time.monotonic()
        self._planned = self._planned or self._compiled
        if self._progress:
            self._progress.planned(variants, to_compile)

    def finished(self, variant: PlannedVariant, outcome: Built | Failed, seconds: float) -> None:
        self._compiled = time.monotonic()
        if self._progress:
            self._progress.finished(variant, outcome, seconds)

    def phases(self) -> dict[str, float]:
        now = time.monotonic()
        planned, compiled = self._planned or now, self._compiled or now
        return {"planning": planned - self._started, "compiling": compiled - planned, "publishing": now - compiled}
