"""A FlyDSL launch as a recording's line, and why no release serves it."""

import os
import sys

from msgspec.structs import replace

from build_farm.model.arguments import Constant
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import LaunchError, WrongDeviceError
from build_farm.model.matching import EXACT, OTHER_SETTINGS
from build_farm.model.recording import RECORDING_FORMAT, Line, written
from build_farm.model.release import Shard
from build_farm.runtime.catalog import Catalog
from build_farm.serving import misses
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.compiler_check import CompilerCheck
from build_farm.toolchains.flydsl import SPEC, compat, programs, settings
from build_farm.toolchains.flydsl.launches import LaunchRequest, request_from
from build_farm.toolchains.flydsl.programs import Program

COMPILER_CHECK = CompilerCheck(SPEC, compat.VERSION)


def line_for(request: LaunchRequest, program: Program) -> Line:
    kernel, specialization = request.kernel, request.specialization("", settings.buildable(program.knobs))
    why = settings.unsupported(program.knobs)
    if not (why or _is_repeatable(request, program)):
        why = "it is made at run time from more than a line can hold, so only a `call` entry can build it"
    if why:
        return Line(RECORDING_FORMAT, str(kernel), program.target, unservable=why)
    pairs = zip(kernel.parameters, specialization.arguments, strict=True)
    signature = {parameter.name: written(item) for parameter, item in pairs if not isinstance(item, Constant)}
    return Line.of_variant(str(kernel), program.target, signature, specialization.chosen(kernel), specialization.knobs)


def _is_repeatable(request: LaunchRequest, program: Program) -> bool:
    """Return whether a build would get the same IR from the line."""
    module = request.jit.func.__module__
    if not os.path.isfile(getattr(sys.modules.get(module), "__file__", None) or ""):
        return False
    try:
        again = request_from(f"{module}:{request.kernel.name}", request.specialization("", {}))
        return again.kernel.source == request.kernel.source and programs.front_end(again).digest == program.digest
    except Exception:
        return False


def shards_of(request: LaunchRequest) -> list[tuple[Catalog, Shard]]:
    """Return the active releases' shards of this function. Raises WrongDeviceError."""
    refs = SESSION.shards_for(SESSION.context.device()) if SESSION.catalogs else []
    return [(catalog, catalog.shard(ref)) for catalog, ref in refs if ref.source == request.kernel.source]


def settings_rank(catalog: Catalog, shard: Shard, built: settings.Settings, wanted: settings.Settings) -> int | None:
    """Rank a variant's settings for a launch; None if they rule it out."""
    # Format 1 has no settings, only a digest of the entry's `env`.
    given = sorted((name, os.environ.get(name)) for name in wanted)
    if built == wanted or (catalog.root.format == 1 and fingerprint(given) == shard.environment):
        return EXACT
    return OTHER_SETTINGS if settings.same_numerics(built, wanted) and not SESSION.policy.exact else None


def explain(request: LaunchRequest, program: Program, line: Line) -> LaunchError:
    what, wanted = f"{request.kernel} on {program.target}", request.specialization("", program.knobs)
    try:
        shards = shards_of(request)
    except WrongDeviceError as error:
        return misses.wrong_device(what, error)
    for catalog, shard in shards:
        if shard.target != program.target:
            return misses.wrong_device(what, f"the GPU is a {shard.target}. Unset ARCH and FLYDSL_GPU_ARCH.")
        if COMPILER_CHECK.difference(catalog.root):
            return COMPILER_CHECK.error(what, catalog)
    for catalog, shard in shards:
        built = [item.specialization for item in shard.variants] + [item.specialization for item in shard.dropped]
        # Only other settings can explain other IR, and only by ruling the variant out.
        similar = (item for item in built if replace(item, program="", knobs=wanted.knobs).key == wanted.key)
        if any(settings_rank(catalog, shard, item.knobs, wanted.knobs) is not None for item in similar):
            return misses.stale_source(what, catalog)
    return misses.no_variant(what, [shard for _, shard in shards], wanted, line, exact=True)
