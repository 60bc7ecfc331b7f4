"""Preflight: compares this machine's FlyDSL and functions with a release's. It imports users' modules."""

import dis
import inspect
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from build_farm.model.errors import NotImportableError, listing
from build_farm.model.matching import EXACT, differing_settings
from build_farm.model.release import Shard, Variant
from build_farm.model.results import Finding, FindingStatus
from build_farm.runtime.catalog import Catalog
from build_farm.serving.host_functions import LIBRARY_CODE, has_host_module, is_library_code, names_library_code
from build_farm.serving.preflight import STALE, UNCHECKED, VariantFinding, compare_compiler, speed_note, worst
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.common.packages import toolchain_of
from build_farm.toolchains.flydsl import SPEC, compat, factories, launches, programs, settings
from build_farm.toolchains.flydsl.serve.explanations import settings_rank


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield compare_compiler(SPEC.title, toolchain_of("flydsl", ignored="_native_digest.py"), compat.VERSION, catalog)
    for shard in shards:
        for variant in shard.variants:
            # The comparison imports the function's module, which may change a setting.
            finding = VariantFinding.of(shard, variant, *_compare(shard, variant))
            built, now = variant.specialization.knobs, settings.Variables(shard.target).current()
            for_speed = {n: built.get(n) for n in differing_settings(built, now) if settings.is_for_speed(n)}
            verdict = VariantFinding.of(shard, variant, *_compare_settings(catalog, shard, variant, now))
            yield replace(worst([finding, verdict]), env=for_speed)


def _compare_settings(
    catalog: Catalog, shard: Shard, variant: Variant, now: settings.Settings
) -> tuple[FindingStatus, str]:
    built = variant.specialization
    names = differing_settings(built.knobs, now)
    if (rank := settings_rank(catalog, shard, built.knobs, now)) is not None:
        return "ok", "" if rank == EXACT else speed_note(names)
    names = [name for name in names if not settings.is_for_speed(name)]
    if lacked := [f"{name}={built.knobs[name]}" for name in names if name not in now]:
        return "unchecked", f"it was built with {listing(lacked)}, which the program must set before the launch"
    for other in (item.specialization for item in shard.variants):
        is_alike = replace(other, program=built.program, knobs=built.knobs).key == built.key
        if is_alike and settings_rank(catalog, shard, other.knobs, now) is not None:
            return "ok", ""
    return "mismatch", f"its launches would miss: it was not built with this process's {listing(names)}"


def _compare(shard: Shard, variant: Variant) -> tuple[FindingStatus, str]:
    place, built = str(shard.kernel), variant.specialization
    try:
        if (found := launches.find(place)) is None:
            return ("unchecked", UNCHECKED) if shard.calls else ("mismatch", "the module has no such function")
    except NotImportableError as error:
        return ("unchecked", UNCHECKED) if has_host_module(shard) else ("mismatch", f"{error}; check PYTHONPATH")
    try:
        if is_library_code(found[0]) or names_library_code(built, import_object):
            return "unchecked", LIBRARY_CODE
        with settings.Variables(shard.target).applied(built.knobs):
            program = programs.front_end(request := launches.request_from(place, built))
        if program.digest == built.program and variant.built.ir_digest in ("", program.ir_digest):
            return "ok", ""
    except (launches.BadSettingError, NotImportableError):
        return "unchecked", UNCHECKED
    except Exception as error:
        return "mismatch", f"FlyDSL rejects it: {type(error).__name__}: {error}"
    factory_call = factories.factory_call_of(request.jit)
    if factory_call and _hides_arguments(factory_call):
        return "unchecked", UNCHECKED
    return "mismatch", STALE


def _hides_arguments(factory_call: factories.FactoryCall) -> bool:
    """Return whether the factory may have reassigned its arguments, which we read only after it has run."""
    factory = inspect.unwrap(factory_call.factory)
    stored = {item.argval for item in dis.get_instructions(factory) if item.opname.startswith("STORE_")}
    return len(inspect.signature(factory).parameters) > len(factory_call.defaults) or not stored.isdisjoint(
        factory_call.defaults
    )
