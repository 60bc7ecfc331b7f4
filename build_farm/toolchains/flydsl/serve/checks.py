"""Preflight: compares this machine's FlyDSL, settings and functions with a release's. It imports users' modules."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress

from build_farm.model.errors import NotImportableError
from build_farm.model.matching import EXACT
from build_farm.model.release import Shard, Variant
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog
from build_farm.serving.host_functions import LIBRARY_CODE, has_host_module, is_library_code, names_library_code
from build_farm.serving.preflight import STALE, UNCHECKED, Verdict
from build_farm.serving.settings_check import SettingsCheck
from build_farm.toolchains.common.imports import import_module, import_object
from build_farm.toolchains.flydsl import factories, launches, programs, settings
from build_farm.toolchains.flydsl.serve.explanations import COMPILER_CHECK, settings_rank


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield COMPILER_CHECK.finding(catalog)
    by_name: dict[str, list[Shard]] = {}
    for shard in shards:
        by_name.setdefault(str(shard.kernel), []).append(shard)
        with suppress(NotImportableError):  # All imports come first, since any of them may change a setting.
            import_module(shard.kernel.module)
    variables = settings.Variables(shards[0].target)
    now = variables.current()

    def cost(shard: Shard, variant: Variant) -> int | None:
        return settings_rank(catalog, shard, variant.specialization.knobs, now)

    for same_name in by_name.values():
        check = SettingsCheck(same_name, now, cost, settings.same_numerics)
        for shard in same_name:
            has_match = False
            for variant in shard.variants:
                # Format 1 stored no settings, so only those of this process can have been the build's.
                is_ours = catalog.root.format == 1 and cost(shard, variant) == EXACT
                with variables.applied(now if is_ours else variant.specialization.knobs):
                    status, detail = _compare(shard, variant)
                has_match |= status == "ok"
                # Between two launches, host code may change what the function reads.
                is_launched = any(origin.kind == "call" and not origin.fallback for origin in variant.origins)
                if status == "mismatch" and has_match and is_launched:
                    status, detail = "unchecked", UNCHECKED
                yield check.finding(shard, variant, (status, detail))


def _compare(shard: Shard, variant: Variant) -> Verdict:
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
        program = programs.front_end(request)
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
