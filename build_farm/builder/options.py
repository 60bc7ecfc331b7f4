"""The options of one build, validated."""

import math
import os
import re
from collections.abc import Sequence

from msgspec import Struct

from build_farm.builder.defaults import DEFAULT_MEMORY_GIB, DEFAULT_TIMEOUT
from build_farm.model.errors import UsageError
from build_farm.model.release import NAME_RULE, is_name
from build_farm.store.backends.registry import Location
from build_farm.workers.machine import usable_cores


class JobLimits(Struct, frozen=True):
    seconds: float
    memory_bytes: int


class BuildOptions(Struct, frozen=True):
    """Raises UsageError for an invalid value or combination."""

    manifests: Sequence[str | os.PathLike[str]]
    store: Location
    timeout: float
    memory_gib: float
    targets: Sequence[str] = ()
    only: str | None = None
    tag: str | None = None
    jobs: int | None = None
    warnings_as_errors: bool = False
    cache: Location = None
    cache_read_only: bool = False
    shard: str | None = None
    scheduler: str | None = None
    all_variants: bool = True

    def __post_init__(self) -> None:
        if self.tag is not None and not is_name(self.tag):
            raise UsageError(f"invalid tag {self.tag!r}: use {NAME_RULE}.")
        for name, number in (("-j", self.jobs), ("--timeout", self.timeout), ("--memory", self.memory_gib)):
            if number is not None and not (math.isfinite(number) and 0 < number <= 1e6):
                raise UsageError(f"{name} cannot be {number}: give a number above 0, up to 1,000,000.")
        if self.cache is not None and re.match(r"(?i)https?:|$", os.fspath(self.cache)):
            raise UsageError(
                "--cache takes a folder, s3://BUCKET/PREFIX or a bundle: a cache must be listed, which HTTP cannot."
            )
        if self.cache_read_only and not self.cache:
            raise UsageError("--cache-read-only needs --cache. Name the shared store there, and a folder in --store.")
        if self.part and self.tag is not None:
            raise UsageError("a build with --shard makes no release to tag. Give --tag to the last, plain build.")

    @property
    def flags(self) -> list[str]:
        """The flags, beside --store, that a rebuild of one variant must repeat."""
        limits = (("--timeout", self.timeout, DEFAULT_TIMEOUT), ("--memory", self.memory_gib, DEFAULT_MEMORY_GIB))
        return [word for flag, value, default in limits if value != default for word in (flag, f"{value:g}")]

    @property
    def threads(self) -> int:
        return self.jobs or usable_cores()

    @property
    def limits(self) -> JobLimits:
        return JobLimits(self.timeout, int(self.memory_gib * 2**30))

    @property
    def part(self) -> tuple[int, int] | None:
        """`shard` as an index from 0, and the number of shards."""
        if self.shard is None:
            return None
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", self.shard.strip())
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"--shard cannot be {self.shard!r}: write I/N, with I from 1 to N, as in 2/4.")
        return int(match[1]) - 1, int(match[2])
