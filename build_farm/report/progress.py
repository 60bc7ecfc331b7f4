"""A build's progress on standard error: a bar on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from build_farm.model.results import PlannedVariant, Progress
from build_farm.model.variants import Built, Failed
from build_farm.report.text import as_text, config_line, counted

_SECONDS_BETWEEN_LINES = 10


class _Lines:
    def __init__(self, failures: bool) -> None:
        self._failures = failures
        self._total = self._done = 0
        self._started = self._said = time.monotonic()

    def planned(self, variants: int, to_compile: int) -> None:
        self._total = to_compile
        self._started = self._said = time.monotonic()
        self._say(f"{counted(variants, 'variant')}, {to_compile:,} to compile")

    def finished(self, variant: PlannedVariant, outcome: Built | Failed, seconds: float) -> None:
        self._done += 1
        count, now = f"[{self._done}/{self._total}]", time.monotonic()
        if self._failures and isinstance(outcome, Failed):
            config = config_line(variant.origin, variant.specialization)
            self._say(f"{count} failed ({outcome.kind}): {variant.name} on {variant.target.name}  {config}")
        elif self._done == self._total:
            self._say(f"{count} done in {now - self._started:.1f} s")
        elif now - self._said >= _SECONDS_BETWEEN_LINES:
            self._say(f"{count} about {(now - self._started) / self._done * (self._total - self._done):.0f} s left")

    def _say(self, line: str) -> None:
        self._said = time.monotonic()
        print(as_text(line), file=sys.stderr, flush=True)


class _Bar:
    def __init__(self) -> None:
        from rich import console, progress

        self.display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("ETA"),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            speed_estimate_period=300,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self.display.add_task("planning", total=None)
        self._failed = 0

    def planned(self, variants: int, to_compile: int) -> None:
        self.display.update(self._task, description="compiling", total=to_compile, refresh=True)

    def finished(self, variant: PlannedVariant, outcome: Built | Failed, seconds: float) -> None:
        self._failed += isinstance(outcome, Failed)
        description = f"compiling, {self._failed:,} failed" if self._failed else "compiling"
        self.display.update(self._task, advance=1, description=description)


def has_terminal() -> bool:
    import importlib.util

    is_live = sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb"
    return is_live and importlib.util.find_spec("rich") is not None


@contextmanager
def shown_progress(*, failures: bool = True) -> Iterator[Progress]:
    """`failures` says whether each gets a line."""
    if has_terminal():
        bar = _Bar()
        with bar.display:
            yield bar
    else:
        yield _Lines(failures)
