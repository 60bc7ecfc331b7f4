"""Triton's `Server`: it replaces the JIT's compiler with a lookup in the active releases."""

import importlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from build_farm._patch import UnsupportedVersionError, patch
from build_farm.model.release import Shard, Variant
from build_farm.runtime.catalog import Catalog
from build_farm.toolchains.common.dynamo import hide_from_dynamo
from build_farm.toolchains.common.import_hooks import when_imported

if TYPE_CHECKING:
    from build_farm.model.results import Finding
    from build_farm.serving.virtual_program import ProgramTracer


def install() -> None:
    when_imported("triton", _patch_triton)


def emulate(tracer: "ProgramTracer") -> None:
    when_imported("triton", lambda: importlib.import_module(f"{__name__}.virtual").install(tracer))


def preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    """Return False: no Triton variant has a host launcher, so the runtime loads them all."""
    return False


def preflight(catalog: Catalog, shards: Sequence[Shard]) -> "Iterable[Finding]":
    importlib.import_module("triton")  # First, because this starts serving, which imports the same modules as below.
    from build_farm.toolchains.triton.serve.checks import findings

    return findings(catalog, shards)


@cache
def _patch_triton() -> None:
    """Patch Triton's classes, so that kernels that already exist are served too."""
    import triton

    from build_farm.toolchains.triton import compat

    if not compat.SUPPORTED:
        raise UnsupportedVersionError("triton")
    from build_farm.toolchains.triton.serve import autotuner, compiled_kernel, driver, guards, launch, warmup

    guards.install()
    # A driver that is already active has compiled its shim, and stays.
    patch(importlib.import_module("triton.runtime.driver"), "_create_driver", driver.make_driver)
    launch.install()
    autotuner.install()
    warmup.install()
    hide_from_dynamo(
        launch.run,
        triton.runtime.Autotuner.run,
        triton.runtime.Autotuner.warmup,
        autotuner.run_heuristics,
        autotuner.bench,
        triton.compile,
        compiled_kernel.ServedKernel.run,
        compiled_kernel.ServedKernel._call,
    )
