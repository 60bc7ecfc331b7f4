"""`plan`, `build` and `reproduce`. The builder is imported on use, since a light install lacks its dependencies."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from build_farm.builder.defaults import DEFAULT_MEMORY_GIB as DEFAULT_MEMORY_GIB
from build_farm.builder.defaults import DEFAULT_TIMEOUT as DEFAULT_TIMEOUT
from build_farm.model.errors import UsageError

if TYPE_CHECKING:
    from build_farm.model.results import BuildResult, Plan, PlanProgress, Progress, Reproduction
    from build_farm.store.backends.registry import Location

Manifests = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def plan(
    manifests: Manifests,
    *,
    store: Location = None,
    against: str | None = None,
    targets: Sequence[str] = (),
    warnings_as_errors: bool = False,
    only: str | None = None,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: PlanProgress | None = None,
) -> Plan:
    """The variants that the manifests name. It compiles nothing, and raises ManifestError.

    Where there is a store, `forecast` says which a build would compile, and in which input each differs from the
    release `against`: by default, the one that has its manifest's name.
    """
    with full_install():
        from build_farm.builder.options import BuildOptions
        from build_farm.builder.preview.forecast import run_plan

    options = BuildOptions(
        _paths(manifests),
        store,
        timeout,
        DEFAULT_MEMORY_GIB,
        as_list(targets),
        only,
        jobs=jobs,
        warnings_as_errors=warnings_as_errors,
    )
    with full_install():
        return run_plan(options, against, progress)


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
    all_variants: bool = True,
    progress: Progress | None = None,
) -> BuildResult:
    """Build, check and publish. A variant that fails is a value in the result, not an exception.

    Without `all_variants`, the result may only count a cached variant that does not spill, which is quicker.
    """
    with full_install():
        from build_farm.builder.options import BuildOptions
        from build_farm.builder.pipeline import run_build

    options = BuildOptions(
        manifests=_paths(manifests),
        store=store,
        timeout=timeout,
        memory_gib=memory_gib,
        targets=as_list(targets),
        only=only,
        tag=tag,
        jobs=jobs,
        warnings_as_errors=warnings_as_errors,
        cache=cache,
        cache_read_only=cache_read_only,
        shard=shard,
        scheduler=scheduler,
        all_variants=all_variants,
    )
    with full_install():  # The builder imports its stages only if it needs them.
        return run_build(options, progress)


def reproduce(
    manifests: Manifests,
    *,
    store: Location = None,
    against: str | None = None,
    sample: int | None = None,
    seed: int | None = None,
    targets: Sequence[str] = (),
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    memory_gib: float = DEFAULT_MEMORY_GIB,
    progress: Progress | None = None,
) -> Reproduction:
    """Compile a release's variants again with no cache, and compare the bytes. It writes nothing to the store.

    The release is `against`, or else the one that has its manifest's name. A variant that differs is a value in the
    result, not an exception.
    """
    with full_install():
        from build_farm.builder.options import BuildOptions
        from build_farm.builder.verification.reproduction import run_reproduction

    options = BuildOptions(_paths(manifests), store, timeout, memory_gib, as_list(targets), jobs=jobs)
    with full_install():
        return run_reproduction(options, against, sample, seed, progress)


def _paths(manifests: Manifests) -> list[str | os.PathLike[str]]:
    paths = [manifests] if isinstance(manifests, str | os.PathLike) else list(manifests)
    if not paths:
        raise UsageError("name at least one manifest.")
    return paths


def as_list(names: Sequence[str]) -> list[str]:
    """Accept one name where several may be given."""
    return [names] if isinstance(names, str) else list(names)


@contextmanager
def full_install() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this install cannot build: it lacks `{error.name}`. "
            "`pip install psutil pycxxfilt lz4 pyelftools pyyaml rich` adds what building needs, "
            "and leaves Triton as it is."
        ) from None
