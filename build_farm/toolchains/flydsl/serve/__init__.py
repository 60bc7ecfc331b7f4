"""FlyDSL's `Server`: it replaces the JIT's compiler with a lookup in the active releases."""

import importlib.util
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from build_farm._patch import patch
from build_farm.model.errors import NoDeviceError
from build_farm.model.release import Shard, Variant
from build_farm.runtime.catalog import Catalog
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.import_hooks import when_imported

if TYPE_CHECKING:
    from build_farm.model.results import Finding
    from build_farm.serving.virtual_program import ProgramTracer


@cache
def install() -> None:
    when_imported("flydsl.runtime.device", _patch_architecture)
    when_imported("flydsl.compiler", lambda: _import("launch").install())


def emulate(tracer: "ProgramTracer") -> None:
    from build_farm.toolchains.flydsl import rocm

    when_imported("flydsl.runtime.device", lambda: rocm.emulate(tracer.target, tracer.machine.folder))
    when_imported("flydsl.compiler", lambda: _import("virtual").ProgramInterceptor(tracer))


def preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    return bool(importlib.util.find_spec("flydsl") and _import("launch").preload(catalog, shard, variant, device))


def preflight(catalog: Catalog, shards: Sequence[Shard]) -> "Iterable[Finding]":
    findings: Iterable[Finding] = _import("checks").findings(catalog, shards)
    return findings


def _import(name: str) -> Any:
    """Import a module of this package. FlyDSL comes first: importing it starts serving, which imports these too."""
    importlib.import_module("flydsl.compiler")
    return importlib.import_module(f"{__name__}.{name}")


def _patch_architecture() -> None:
    """Ask the driver which GPU this is. FlyDSL runs a ROCm program, and assumes a gfx942 if that is missing.

    Neither way starts HIP in this process, which may yet fork.
    """

    @cache
    def architecture() -> str:
        try:
            name = SESSION.target(may_start=False)
        except NoDeviceError:
            name = ""
        return name if name.startswith("gfx") else str(original())

    original = patch(importlib.import_module("flydsl.runtime.device"), "_arch_from_hardware", architecture)
