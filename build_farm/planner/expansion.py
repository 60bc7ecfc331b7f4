"""Expands each entry on each target to its bindings: from the local cache, or else in a worker."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from build_farm.model.errors import NotImportableError, Problem
from build_farm.model.manifest import CallEntry, Entry
from build_farm.model.results import PlanProgress
from build_farm.model.shapes import size
from build_farm.planner import traces
from build_farm.planner.logs import with_log
from build_farm.toolchains.base import Binding
from build_farm.trace.results import Trace
from build_farm.workers.pool import MOST_IDLE_TEMPLATES, Pool
from build_farm.workers.processes import EndedError
from build_farm.workers.protocol import Expand, Expansion, Site

# What a worker or the local cache gave, and the state of its inputs.
_Result = tuple[Sequence[Binding] | Trace, dict[str, str] | None]


def expand(
    pool: Pool, work: Sequence[tuple[Site, Entry]], progress: PlanProgress | None
) -> tuple[list[Expansion], int]:
    """Expand each item. Also return the number of points at which host code was called."""
    # Entries of one module have the same thousand inputs, so those are held once.
    held: dict[frozenset[tuple[str, str]], dict[str, str]] = {}

    def shared(result: _Result) -> _Result:
        value, inputs = result
        return value, inputs and held.setdefault(frozenset(inputs.items()), inputs)

    cached = [hit and shared(hit) for hit in (pool.local_cache.expansion(site, entry) for site, entry in work)]
    missing = {at: item for at, item in enumerate(work) if not cached[at]}
    sites = list(dict.fromkeys(site for site, _ in missing.values()))
    pool.expect(sites)
    # Imports come first. Else every thread would take a share of one trace, and wait for the same template.
    for site in sites[:MOST_IDLE_TEMPLATES]:
        pool.threads.submit(pool.template, site)
    futures = {at: _start(pool, site, entry) for at, (site, entry) in missing.items()}
    if progress and missing:
        progress.planned(len(missing))
    expansions = []
    for at, (site, entry) in enumerate(work):
        value, inputs = cached[at] or shared(_finish(pool, site, entry, futures.pop(at)))
        if progress and at in missing:
            progress.moved(1)
        bindings = traces.bindings_of(value, entry, site) if isinstance(value, Trace) else value
        expansions.append(Expansion(bindings, inputs))
    calls = (entry.call for _, entry in missing.values() if isinstance(entry, CallEntry))
    return expansions, sum(size(shape) for call in calls for shape in call.shapes)


def _start(pool: Pool, site: Site, entry: Entry) -> Sequence[Future[Any]]:
    if isinstance(entry, CallEntry):
        return traces.start_trace(pool, site, entry)
    return [pool.threads.submit(pool.ask, site, Expand(entry), Expansion)]


def _finish(pool: Pool, site: Site, entry: Entry, futures: Sequence[Future[Any]]) -> _Result:
    try:
        results = [future.result() for future in futures]
    except NotImportableError as error:
        at = next((setting.at for setting in entry.setup if setting.value == error.module), entry.kernel_at)
        return [Binding(problems=(with_log(Problem(at, str(error), error.remedy, error.code), error.log),))], None
    except EndedError as ended:
        cause = f"importing `{entry.kernel}` {ended.describe(pool.timeout)}"
        remedy = "check that it can be imported with no GPU" if ended.code else "raise --timeout, or fix the module"
        problem = Problem(entry.kernel_at, cause, remedy, "import-failed")
        return [Binding(problems=(with_log(problem, ended.python + ended.native),))], None
    if isinstance(entry, CallEntry):
        trace = traces.merge(results)
        if not trace.failures:
            pool.local_cache.keep_expansion(site, entry, replace(trace, inputs=None), trace.inputs)
        return trace, None if trace.failures else trace.inputs
    expansion: Expansion = results[0]
    if not any(binding.problems for binding in expansion.bindings):
        pool.local_cache.keep_expansion(site, entry, expansion.bindings, expansion.inputs)
    return expansion.bindings, expansion.inputs
