"""What moving, naming and collecting releases returns."""

from typing import Protocol

from msgspec import Struct

# What `gc` keeps: earlier releases of each ref, and all that is younger than this.
DEFAULT_KEEP = 3
DEFAULT_AGE = "1d"


class TransferProgress(Protocol):
    """Told of a transfer's course, in bytes, from any thread."""

    def planned(self, size: int) -> None: ...

    def moved(self, size: int) -> None: ...


class Transfer(Struct, frozen=True):
    release: str
    # The ref that now names it at the destination; None where none was moved.
    ref: str | None
    source: str
    destination: str
    targets: tuple[str, ...]
    # The release's targets that the destination does not hold.
    lacking: tuple[str, ...]
    # Code objects that were moved, those that were there already, and the compressed size of all that was moved.
    moved: int
    reused: int
    bytes: int
    # The trusted key that signed it; None where no keys are trusted, so that nothing was checked.
    signed_by: str | None


class Signed(Struct, frozen=True):
    release: str
    key: str


class Tag(Struct, frozen=True):
    ref: str
    release: str
    # What `rollback` goes back to, the latest first.
    history: tuple[str, ...]


class Collected(Struct, frozen=True):
    """What `gc` removed, or in a dry run would remove."""

    dry_run: bool
    releases: tuple[str, ...]
    files: tuple[str, ...]
    bytes: int
    kept: int
    # When the oldest writer that is running, or was killed within a day, began. All that is younger was spared.
    claimed_since: float | None
