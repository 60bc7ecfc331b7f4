"""Whether this machine's FlyDSL functions are those of a release. It imports users' modules."""

import dis
import inspect
from collections.abc import Iterator, Sequence

from build_farm.model.release import Shard
from build_farm.model.results import Finding
from build_farm.toolchains.flydsl import factories, programs, requests
from build_farm.toolchains.importing import NotImportableError


def findings(shards: Sequence[Shard]) -> Iterator[Finding]:
    return (_function(shard) for shard in shards if shard.variants)


def _function(shard: Shard) -> Finding:
    """One variant stands for all, since the front end may take seconds for each."""
    place, built = str(shard.kernel), shard.variants[0].specialization
    later = Finding(place, "unchecked", "it is made at run time, and is checked at its first launch")
    try:
        if requests.find(place) is None:
            return Finding(place, "mismatch", "the module has no such function")
    except NotImportableError as error:
        return Finding(place, "mismatch", f"{error}; check PYTHONPATH")
    try:
        request = requests.request_from(place, built)
        if programs.front_end(request).digest == built.program:
            return Finding(place, "ok", "")
    except requests.BadSettingError:
        return later
    except Exception as error:
        return Finding(place, "mismatch", f"FlyDSL rejects it: {type(error).__name__}: {error}")
    making = factories.making_of(request.jit)
    if making and _hides_arguments(making):
        return later
    return Finding(
        place, "mismatch", "stale: its source, a helper or a value that it reads has changed since the build"
    )


def _hides_arguments(making: factories.Making) -> bool:
    """We see a factory's arguments only once it has made the function, and it may have assigned to them by then."""
    factory = inspect.unwrap(making.factory)
    stored = {item.argval for item in dis.get_instructions(factory) if item.opname.startswith("STORE_")}
    return len(inspect.signature(factory).parameters) > len(making.defaults) or not stored.isdisjoint(making.defaults)
