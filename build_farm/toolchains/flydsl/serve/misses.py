"""A FlyDSL launch as a recording's line, and why no release serves it."""

import os
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from build_farm.model.arguments import Constant
from build_farm.model.errors import LaunchError, MissError, StaleKernelError, WrongDeviceError
from build_farm.model.recording import RECORDING_FORMAT, Line, written
from build_farm.model.release import Shard
from build_farm.runtime.catalog import Catalog
from build_farm.serving.misses import covering_entry, nearest
from build_farm.serving.session import SESSION
from build_farm.toolchains.flydsl import compat, programs
from build_farm.toolchains.flydsl.launches import Request, request_from
from build_farm.toolchains.flydsl.programs import Program


def line_for(request: Request, program: Program) -> Line:
    kernel, specialization = request.kernel, request.specialization("")
    if not _is_repeatable(request, program):
        why = "it is made at run time from more than a line can hold, so only a `call` entry can build it"
        return Line(RECORDING_FORMAT, str(kernel), program.target, unservable=why)
    pairs = zip(kernel.parameters, specialization.arguments, strict=True)
    signature = {parameter.name: written(item) for parameter, item in pairs if not isinstance(item, Constant)}
    return Line(RECORDING_FORMAT, str(kernel), program.target, signature, specialization.chosen(kernel))


def _is_repeatable(request: Request, program: Program) -> bool:
    """Do what a build would do with the line, and see whether the same IR comes of it."""
    module = request.jit.func.__module__
    if not os.path.isfile(getattr(sys.modules.get(module), "__file__", None) or ""):
        return False
    try:
        again = request_from(f"{module}:{request.kernel.name}", request.specialization(""))
        return again.kernel.source == request.kernel.source and programs.front_end(again).digest == program.digest
    except Exception:
        return False


def explain(request: Request, program: Program, line: Line, shards: Sequence[tuple[Catalog, Shard]]) -> LaunchError:
    what, wanted = f"{request.kernel} on {program.target}", request.specialization("")
    for catalog, shard in shards:
        if shard.target != program.target:
            return WrongDeviceError(
                f"{what} cannot be served: the GPU is a {shard.target}. Unset ARCH and FLYDSL_GPU_ARCH."
            )
        if (version := catalog.built_with("flydsl")) != compat.VERSION:
            why = f"{catalog} was built with FlyDSL {version}, and this is {compat.VERSION}"
            return StaleKernelError(f"{what} is stale: {why}. Build with this FlyDSL, or install that one.")
    for catalog, shard in shards:
        built = [item.specialization for item in shard.variants] + [item.specialization for item in shard.dropped]
        if any(replace(item, program="").key == wanted.key for item in built):
            why = f"its source, a helper or a value that it reads has changed since {catalog} was built"
            return StaleKernelError(f"{what} is stale: {why}. Build again.")
    names = " or ".join(f"`{catalog.root.name}`" for catalog in SESSION.catalogs)
    head = f"{what} has no variant for this launch in {names}" if shards else f"{what} is not in {names}"
    cover = f"To cover it, add this to the manifest's kernels:\n{covering_entry(line)}"
    cover = "To cover it, trace its host function with a `call` entry." if line.unservable else cover
    return MissError(f"{head}.\n{nearest([shard for _, shard in shards], wanted, exact=True)}{cover}")
