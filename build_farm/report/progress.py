"""The progress of builds and transfers on standard error: a bar on a terminal, plain lines anywhere else."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from build_farm.model.results import PlannedVariant, Progress
from build_farm.model.variants import Built, Failed
from build_farm.report.text import as_text, config_line, counted, shown_size

_SECONDS_BETWEEN_LINES = 10


class Display(ExitStack):
    """Shows a count, of variants or bytes, that advances towards a total. It is a `TransferProgress`."""

    def __init__(self, label: str, *, in_bytes: bool) -> None:
        super().__init__()
        self.label = label
        self._in_bytes = in_bytes
        self.total = self._done = 0
        self._started = self._printed = time.monotonic()
        self._lock = threading.Lock()
        self._bar = None
        if sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb" and find_spec("rich"):
            from rich import console, progress

            columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
            columns.append(progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn())
            columns.append(progress.TransferSpeedColumn() if in_bytes else progress.TimeElapsedColumn())
            self._bar = progress.Progress(
                *columns,
                "ETA",
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                speed_estimate_period=300,
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task(label, total=None)
            self.enter_context(self._bar)

    def planned(self, size: int, line: str = "") -> None:
        """Add to the total. `line` is printed if there is no bar."""
        self.total += size
        self._started = self._printed = time.monotonic()
        if self._bar:
            self._bar.update(self._task, description=self.label, total=self.total, refresh=True)
        elif line:
            self._print(line)

    def moved(self, size: int, line: str = "") -> None:
        """Advance the count. `line` is printed if there is no bar."""
        with self._lock:
            self._done += size
            now, left = time.monotonic(), self.total - self._done
            if self._bar:
                self._bar.update(self._task, description=self.label, advance=size)
            elif size and (line or not left or now - self._printed >= _SECONDS_BETWEEN_LINES):
                elapsed, done, total = now - self._started, self._done, self.total
                count = f"{shown_size(done)} of {shown_size(total)}" if self._in_bytes else f"{done}/{total}"
                status = f"about {elapsed / done * left:.0f} s left" if left else f"done in {elapsed:.1f} s"
                self._print(f"[{count}] {line or status}")

    def _print(self, line: str) -> None:
        self._printed = time.monotonic()
        print(as_text(line), file=sys.stderr, flush=True)


class _BuildProgress:
    def __init__(self, display: Display, failures: bool) -> None:
        self._display = display
        self._failures = failures
        self._failed = 0

    def planned(self, variants: int, to_compile: int) -> None:
        self._display.label = "compiling"
        line = f"{counted(variants, 'variant')}, {to_compile:,} to compile"
        self._display.planned(to_compile - self._display.total, line)  # A later round reports the running total.

    def finished(self, variant: PlannedVariant, outcome: Built | Failed, seconds: float) -> None:
        line = ""
        if isinstance(outcome, Failed):
            self._failed += 1
            self._display.label = f"compiling, {self._failed:,} failed"
            line = f"failed ({outcome.kind}): {variant.name} on {variant.target.name}  {config_line(variant)}"
        self._display.moved(1, line if self._failures else "")


@contextmanager
def shown_progress(*, failures: bool = True) -> Iterator[Progress]:
    """Show a build's progress. `failures` says whether each failure gets a line."""
    with Display("planning", in_bytes=False) as display:
        yield _BuildProgress(display, failures)
