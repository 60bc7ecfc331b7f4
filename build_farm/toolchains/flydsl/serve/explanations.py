"""A FlyDSL launch as a recording's line, and why no release serves it."""

import os
import sys

from msgspec.structs import replace

from build_farm.model.arguments import Constant
from build_farm.model.errors import LaunchError, WrongDeviceError
from build_farm.model.recording import RECORDING_FORMAT, Line, written
from build_farm.model.release import Shard
from build_farm.runtime.catalog import Catalog
from build_farm.serving import misses
from build_farm.serving.session import SESSION
from build_farm.toolchains.flydsl import SPEC, compat, programs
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
    """Return whether a build would get the same IR from the line."""
    module = request.jit.func.__module__
    if not os.path.isfile(getattr(sys.modules.get(module), "__file__", None) or ""):
        return False
    try:
        again = request_from(f"{module}:{request.kernel.name}", request.specialization(""))
        return again.kernel.source == request.kernel.source and programs.front_end(again).digest == program.digest
    except Exception:
        return False


def shards_of(request: Request) -> list[tuple[Catalog, Shard]]:
    """Return the active releases' shards of this function. Raises WrongDeviceError."""
    refs = SESSION.shards_for(SESSION.context.device()) if SESSION.catalogs else []
    return [(catalog, catalog.shard(ref)) for catalog, ref in refs if ref.source == request.kernel.source]


def explain(request: Request, program: Program, line: Line) -> LaunchError:
    what, wanted = f"{request.kernel} on {program.target}", request.specialization("")
    try:
        shards = shards_of(request)
    except WrongDeviceError as error:
        return misses.wrong_device(what, error)
    for catalog, shard in shards:
        if shard.target != program.target:
            return misses.wrong_device(what, f"the GPU is a {shard.target}. Unset ARCH and FLYDSL_GPU_ARCH.")
        if (version := catalog.built_with(SPEC.name)) != compat.VERSION:
            return misses.stale_compiler(what, catalog, SPEC.title, version, compat.VERSION)
    for catalog, shard in shards:
        built = [item.specialization for item in shard.variants] + [item.specialization for item in shard.dropped]
        if any(replace(item, program="").key == wanted.key for item in built):
            return misses.stale_source(what, catalog)
    return misses.no_variant(what, [shard for _, shard in shards], wanted, line, exact=True)
