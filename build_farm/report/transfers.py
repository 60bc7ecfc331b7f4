"""Transfers, tags and `gc`, as text and as progress on standard error."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from build_farm.model.results import Collected, Tag, Transfer, TransferProgress
from build_farm.report.progress import has_terminal
from build_farm.report.text import counted

_SECONDS_BETWEEN_LINES = 5


def shown_size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return counted(count, "byte")


def transfer_lines(done: Transfer) -> Iterator[str]:
    moved = f"{counted(done.moved, 'code object')} moved ({shown_size(done.bytes)}), {done.reused:,} already there"
    yield f"{done.source} -> {done.destination}: {moved}, for {', '.join(done.targets)}"
    if done.lacking:
        yield f"{done.destination} does not hold this release for {', '.join(done.lacking)}"
    yield f"signed by {done.signed_by[:16]}" if done.signed_by else "no signature was checked or added"
    yield f"{done.ref} -> {done.release}" if done.ref else f"{done.release}; no ref was moved"


def tag_lines(tags: Sequence[Tag]) -> Iterator[str]:
    width = max((len(tag.ref) for tag in tags), default=0)
    for tag in tags:
        yield f"{tag.ref:{width}}  {tag.release}{f'  ({len(tag.history)} earlier)' if tag.history else ''}"
    if not tags:
        yield "The store has no refs."


def collected_lines(done: Collected) -> Iterator[str]:
    verb = "Would remove" if done.dry_run else "Removed"
    yield from done.releases
    if done.claimed_since:
        since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(done.claimed_since))
        yield f"All that is younger than {since} is spared for a writer. If that was killed, delete its claims/keep-*."
    what = f"{counted(len(done.releases), 'release')}, {counted(len(done.files), 'file')}, {shown_size(done.bytes)}"
    yield f"{verb} {what}; {counted(done.kept, 'release')} kept"


class _Lines:
    def __init__(self) -> None:
        self._total = self._done = 0
        self._said = time.monotonic()
        self._lock = threading.Lock()

    def planned(self, size: int) -> None:
        self._total += size

    def moved(self, size: int) -> None:
        with self._lock:
            self._done += size
            if size and (self._done == self._total or time.monotonic() - self._said >= _SECONDS_BETWEEN_LINES):
                self._said = time.monotonic()
                print(f"[{shown_size(self._done)} of {shown_size(self._total)}]", file=sys.stderr, flush=True)


class _Bar:
    def __init__(self) -> None:
        from rich import console, progress

        columns = progress.BarColumn(), progress.DownloadColumn(True), progress.TransferSpeedColumn()
        self.display = progress.Progress(
            *columns, progress.TimeRemainingColumn(), console=console.Console(stderr=True), transient=True
        )
        self._task = self.display.add_task("", total=None)

    def planned(self, size: int) -> None:
        self.display.update(self._task, total=size, completed=0, refresh=True)

    def moved(self, size: int) -> None:
        self.display.advance(self._task, size)


@contextmanager
def shown_transfer() -> Iterator[TransferProgress]:
    if has_terminal():
        bar = _Bar()
        with bar.display:
            yield bar
    else:
        yield _Lines()
