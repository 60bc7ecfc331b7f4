"""Inductor's `Server`. Triton's serves each call of `triton.compile`, and this one leaves Inductor no other work."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

from build_farm._patch import is_supported
from build_farm.model.release import Shard, Variant
from build_farm.runtime.catalog import Catalog
from build_farm.toolchains.common.import_hooks import when_imported

if TYPE_CHECKING:
    from build_farm.model.results import Finding
    from build_farm.serving.virtual_program import ProgramTracer

# Each of Inductor's modules that we patch, and the functions that do so. None is imported before the program does.
_PATCHES = {
    "config": ["graph_keys.patch_config"],
    "codecache": ["graphs.patch_caches", "cpp_kernels.patch_cache"],
    "async_compile": ["kernels.patch_scheduling"],
    "runtime.triton_heuristics": ["kernels.patch_tuner"],
    "codegen.cpp": ["cpp_kernels.patch_code_generator"],
    "codegen.multi_kernel": ["timing.patch_multi_kernel"],
    "fx_passes.pad_mm": ["timing.patch_padding"],
    "select_algorithm": ["timing.patch_templates"],
}


@cache
def install() -> None:
    for module, patches in _PATCHES.items():
        when_imported(f"torch._inductor.{module}", partial(_apply, f"torch._inductor.{module}", patches))


def _apply(module: str, patches: Sequence[str]) -> None:
    if not is_supported(sys.modules["torch"]):  # Triton's server then refuses its kernels, unless they are allowed.
        return
    for ours, _, function in (patch.partition(".") for patch in patches):
        getattr(importlib.import_module(f"{__name__}.{ours}"), function)(importlib.import_module(module))


def emulate(tracer: "ProgramTracer") -> None:
    """Do nothing: on the virtual GPU, torch.compile runs a function as it is written."""


def preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    """Return False: its kernels are Triton's."""
    return False


def preflight(catalog: Catalog, shards: Sequence[Shard]) -> "Iterable[Finding]":
    from build_farm.toolchains.inductor.serve.checks import findings

    return findings(catalog, shards[0].target)
