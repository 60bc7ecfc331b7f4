"""Preflight: compares this machine's FlyDSL and functions with a release's. It imports users' modules."""

import dis
import inspect
from collections.abc import Iterator, Sequence

from build_farm.model.errors import NotImportableError
from build_farm.model.release import Shard, Variant
from build_farm.model.results import Finding, FindingStatus
from build_farm.runtime.catalog import Catalog
from build_farm.serving.host_functions import LIBRARY_CODE, has_host_module, is_library_code, names_library_code
from build_farm.serving.preflight import STALE, UNCHECKED, VariantFinding, compare_compiler
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.common.packages import toolchain_of
from build_farm.toolchains.flydsl import SPEC, compat, factories, launches, programs


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield compare_compiler(SPEC.title, toolchain_of("flydsl", ignored="_native_digest.py"), compat.VERSION, catalog)
    for shard in shards:
        yield from (VariantFinding.of(shard, variant, *_compare(shard, variant)) for variant in shard.variants)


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
        request = launches.request_from(place, built)
        if programs.front_end(request).digest == built.program:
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
