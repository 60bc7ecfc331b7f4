"""Transfers, tags and `gc` as text."""

import time
from collections.abc import Iterator, Sequence

from build_farm.model.release import Tag
from build_farm.model.results import Collected, Transfer
from build_farm.report.text import counted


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
        yield f"Files newer than {since} are kept for a running writer. If it was killed, delete its claims/keep-*."
    what = f"{counted(len(done.releases), 'release')}, {counted(len(done.files), 'file')}, {shown_size(done.bytes)}"
    yield f"{verb} {what}; {counted(done.kept, 'release')} kept"
