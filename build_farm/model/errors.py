"""Every error that a caller may want to catch, each with its exit code."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal

from msgspec import Struct

_MAX_WORD, _MAX_CANDIDATES = 200, 2000


class Position(Struct, frozen=True, order=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


# The kinds of problem. They are public, as the `code` of a problem in `--json`.
Code = Literal[
    "syntax",
    "unreadable",
    "not-found",
    "unsupported",
    "unknown-key",
    "missing-key",
    "invalid-value",
    "duplicate",
    "empty",
    "unused",
    "over-limit",
    "ambiguous",
    "import-failed",
    "missing-argument",
    "missing-constexpr",
    "type-mismatch",
    "trace-failed",
    "not-covered",
    "incomplete-identity",
    "conflict",
    "cache-unavailable",
]


class Problem(Struct, frozen=True, order=True):
    """An error or a warning about an input: where, what, and what to do.

    `cause` and `remedy` are for people. Programs read `code` and `fields`, such as the `name` of an unknown key.
    """

    at: Position
    cause: str
    remedy: str
    code: Code = "invalid-value"
    fields: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, code: Code, at: Position, cause: str, remedy: str, /, **fields: object) -> "Problem":
        return cls(at, cause, remedy, code, tuple((name, str(value)) for name, value in fields.items()))

    def __str__(self) -> str:
        return f"{self.at}  {self.cause}\n  try     {self.remedy}"


class BuildFarmError(Exception):
    exit_code = 1


class UsageError(BuildFarmError):
    exit_code = 2


class ManifestError(UsageError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(sorted(set(problems)))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class NoCompilerError(UsageError):
    """A compiler is not installed, or does not work."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class ReleaseNotFoundError(UsageError):
    """The store is valid, but has no such ref."""


class StoreError(BuildFarmError):
    """A store is out of reach, damaged, untrusted, or too new."""

    exit_code = 3


class DamagedStoreError(StoreError):
    """Stored bytes are missing, or do not match their digest."""


class UntrustedError(StoreError):
    """No trusted key has signed this release under this name."""


class NewerFormatError(StoreError):
    """A later build-farm wrote this."""


class LaunchError(BuildFarmError, RuntimeError):
    """A kernel could not be chosen, loaded or launched."""


class NoDeviceError(LaunchError):
    """There is no driver library, or it sees no GPU."""


class WrongDeviceError(LaunchError):
    """The release, or this store's part of it, holds nothing for this GPU."""


class UnsupportedTargetError(WrongDeviceError, NotImplementedError):
    """An op does not list this GPU's target."""


class NoVariantError(LaunchError):
    """No built variant has this name and config, and admits these arguments."""


class MissError(NoVariantError):
    """A program asked for what no active release holds, and may not compile it."""


class StaleKernelError(MissError):
    """The release holds this kernel, but as another source or another compiler made it."""


class KnownFailureError(MissError):
    """The build tried this variant, and it failed. The message is the build's."""


class CompileRefusedError(MissError):
    """A program went to a compiler by another way than launching a kernel."""


class AmbiguousVariantError(LaunchError):
    """The caller must say more to single out a variant."""


class ArgumentError(LaunchError, TypeError, ValueError):
    """The grid or the arguments of a launch make no sense, whatever was built."""


class DriverError(LaunchError):
    """The GPU driver refused a call."""


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the word of `known` that `word` is most likely a misspelling of."""
    import difflib

    # Comparing takes time in the product of the lengths, and nobody mistypes one word in thousands.
    names = list(islice(known, _MAX_CANDIDATES + 1))
    if len(word) > _MAX_WORD or len(names) > _MAX_CANDIDATES:
        return None
    spellings = {name.lower(): name for name in sorted(names)}
    return next((spellings[match] for match in difflib.get_close_matches(word.lower(), spellings, n=1)), None)


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a remedy for an unknown word: the closest known one, else `otherwise`, else the list."""
    names = sorted(known)
    if match := closest(word, names):
        return f"did you mean `{match}`?"
    return otherwise or f"use one of: {listing(names, 30)}"


def listing(items: Iterable[str], most: int = 12, separator: str = ", ") -> str:
    unique = list(dict.fromkeys(items))
    if len(unique) > most:
        unique[most:] = [f"and {len(unique) - most:,} more"]
    return separator.join(unique) or "none"


class NotImportableError(Exception):
    """A module or object that a manifest names cannot be imported."""

    def __init__(self, cause: str, remedy: str, code: Code = "import-failed", module: str = "", log: str = "") -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.code = code
        self.module = module
        # The traceback of a failed import.
        self.log = log
