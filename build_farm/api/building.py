"""Planning and building. What they need is imported on use, since a light install lacks it."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from build_farm.api.timing import Stopwatch
from build_farm.model.errors import UsageError
from build_farm.model.explanation import explain
from build_farm.model.release import NAME_RULE, is_name
from build_farm.model.results import BuildResult, Plan, Progress
from build_farm.store.locations import Location, open_storage
from build_farm.store.store import writable

DEFAULT_TIMEOUT = 600.0
DEFAULT_MEMORY_GIB = 4.0

Manifests = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def plan(
    manifests: Manifests,
    *,
    store: Location = None,
    against: str | None = None,
    targets: Sequence[str] = (),
    warnings_as_errors: bool = False,
) -> Plan:
    """The variants that the manifests name. It compiles nothing, and raises ManifestError.

    Where there is a store, `forecast` says which a build would compile, and in which input each differs from the
    release `against`: by default, the one that has its manifest's name.
    """
    with full_install():
        from build_farm.build import planning
        from build_farm.build.forecasting import forecast_for
        from build_farm.build.pool import Pool, usable_cores

    with Pool(usable_cores()) as pool:
        planned = planning.plan(
            _paths(manifests),
            pool,
            targets=_names(targets),
            only=None,
            timeout=DEFAULT_TIMEOUT,
            warnings_as_errors=warnings_as_errors,
        )
        forecast = forecast_for(planned.families, pool, store, against)
    variants = tuple(variant for family in planned.families for variant in family.variants)
    shares = explain(variants, pool.memory.seconds())
    return Plan(variants, planned.warnings, shares, pool.jobs, planned.traced, forecast)


def build(
    manifests: Manifests,
    *,
    store: Location = None,
    targets: Sequence[str] = (),
    only: str | None = None,
    tag: str | None = None,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    memory_gib: float = DEFAULT_MEMORY_GIB,
    warnings_as_errors: bool = False,
    cache: Location = None,
    cache_read_only: bool = False,
    shard: str | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> BuildResult:
    """Build, check and publish. A variant that fails is a value in the result, not an exception."""
    with full_install():
        from build_farm.build.pipeline import Order, run_build
        from build_farm.build.pool import usable_cores
        from build_farm.build.scheduling import Caps

    if tag is not None and not is_name(tag):
        raise UsageError(f"{tag!r} cannot be a tag: use {NAME_RULE}.")
    for name, number in (("-j", 1 if jobs is None else jobs), ("--timeout", timeout), ("--memory", memory_gib)):
        if not (math.isfinite(number) and 0 < number <= 1e6):
            raise UsageError(f"{name} cannot be {number}: give a number above 0, up to 1,000,000.")
    if cache is not None and (not os.fspath(cache) or re.match(r"(?i)https?:", os.fspath(cache))):
        raise UsageError(
            "--cache takes a folder, s3://BUCKET/PREFIX or a bundle: a cache must be listed, which HTTP cannot."
        )
    if cache_read_only and not cache:
        raise UsageError("--cache-read-only needs --cache. Name the shared store there, and a folder in --store.")
    if shard is not None and tag is not None:
        raise UsageError("a build with --shard makes no release to tag. Give --tag to the last, plain build.")
    storage = writable(open_storage(store))
    flags = ["--store", storage.location] if store else []
    flags += ["--timeout", f"{timeout:g}"] if timeout != DEFAULT_TIMEOUT else []
    flags += ["--memory", f"{memory_gib:g}"] if memory_gib != DEFAULT_MEMORY_GIB else []
    caps = Caps(timeout, int(memory_gib * 2**30))
    order = Order(
        manifests=_paths(manifests),
        store=storage,
        targets=_names(targets),
        only=only,
        tag=tag,
        jobs=jobs or usable_cores(),
        caps=caps,
        flags=flags,
        warnings_as_errors=warnings_as_errors,
        cache=open_storage(cache) if cache else None,
        cache_read_only=cache_read_only,
        shard=None if shard is None else _part(shard),
        scheduler=scheduler,
    )
    stopwatch = Stopwatch(progress)
    return replace(run_build(order, stopwatch), phases=stopwatch.phases())


def _part(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UsageError(f"--shard cannot be {shard!r}: write I/N, with I from 1 to N, as in 2/4.")
    return int(found[1]) - 1, int(found[2])


def _paths(manifests: Manifests) -> list[str | os.PathLike[str]]:
    paths = [manifests] if isinstance(manifests, str | os.PathLike) else list(manifests)
    if not paths:
        raise UsageError("name at least one manifest.")
    return paths


def _names(targets: Sequence[str]) -> list[str]:
    return [targets] if isinstance(targets, str) else list(targets)


@contextmanager
def full_install() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this install cannot build: it lacks `{error.name}`. Install build-farm with its dependencies."
        ) from None
