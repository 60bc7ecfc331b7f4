"""Preflight: compares this machine's FlyDSL and functions with a release's. It imports users' modules."""

import dis
import inspect
from collections.abc import Iterator, Sequence

from build_farm.model.errors import NotImportableError
from build_farm.model.release import Shard
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog
from build_farm.serving.preflight import STALE, UNCHECKED, compare_compiler
from build_farm.toolchains.common.packages import toolchain_of
from build_farm.toolchains.flydsl import SPEC, compat, factories, launches, programs


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield compare_compiler(SPEC.title, toolchain_of("flydsl", ignored="_native_digest.py"), compat.VERSION, catalog)
    yield from (_function(shard) for shard in shards if shard.variants)


def _function(shard: Shard) -> Finding:
    """Check only the first variant, since the front end may take seconds for each."""
    place, built = str(shard.kernel), shard.variants[0].specialization
    try:
        if launches.find(place) is None:
            return Finding(place, "mismatch", "the module has no such function")
    except NotImportableError as error:
        return Finding(place, "mismatch", f"{error}; check PYTHONPATH")
    try:
        request = launches.request_from(place, built)
        if programs.front_end(request).digest == built.program:
            return Finding(place, "ok", "")
    except launches.BadSettingError:
        return Finding(place, "unchecked", UNCHECKED)
    except Exception as error:
        return Finding(place, "mismatch", f"FlyDSL rejects it: {type(error).__name__}: {error}")
    factory_call = factories.factory_call_of(request.jit)
    if factory_call and _hides_arguments(factory_call):
        return Finding(place, "unchecked", UNCHECKED)
    return Finding(place, "mismatch", STALE)


def _hides_arguments(factory_call: factories.FactoryCall) -> bool:
    """Return whether the factory may have reassigned its arguments, which we read only after it has run."""
    factory = inspect.unwrap(factory_call.factory)
    stored = {item.argval for item in dis.get_instructions(factory) if item.opname.startswith("STORE_")}
    return len(inspect.signature(factory).parameters) > len(factory_call.defaults) or not stored.isdisjoint(
        factory_call.defaults
    )
