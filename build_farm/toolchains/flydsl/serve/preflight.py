"""Whether this machine's FlyDSL functions are those of a release. It imports users' modules."""

import dis
import inspect
from collections.abc import Iterator, Sequence

from build_farm.model.errors import NotImportableError
from build_farm.model.release import Shard
from build_farm.model.results import Finding
from build_farm.toolchains.flydsl import factories, launches, programs


def findings(shards: Sequence[Shard]) -> Iterator[Finding]:
    return (_function(shard) for shard in shards if shard.variants)


def _function(shard: Shard) -> Finding:
    """One variant stands for all, since the front end may take seconds for each."""
    place, built = str(shard.kernel), shard.variants[0].specialization
    later = Finding(place, "unchecked", "it is made at run time, and is checked at its first launch")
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
        return later
    except Exception as error:
        return Finding(place, "mismatch", f"FlyDSL rejects it: {type(error).__name__}: {error}")
    factory_call = factories.factory_call_of(request.jit)
    if factory_call and _hides_arguments(factory_call):
        return later
    return Finding(
        place, "mismatch", "stale: its source, a helper or a value that it reads has changed since the build"
    )


def _hides_arguments(factory_call: factories.FactoryCall) -> bool:
    """We see a factory's arguments only once it has made the function, and it may have assigned to them by then."""
    factory = inspect.unwrap(factory_call.factory)
    stored = {item.argval for item in dis.get_instructions(factory) if item.opname.startswith("STORE_")}
    return len(inspect.signature(factory).parameters) > len(factory_call.defaults) or not stored.isdisjoint(
        factory_call.defaults
    )
