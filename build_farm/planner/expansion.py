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


def expand(
    pool: Pool, work: Sequence[tuple[Site, Entry]], progress: PlanProgress | None
) -> tuple[list[Sequence[Binding]], int]:
    """For each item, a binding for each of its kernels; and the number of points at which host code was called."""
    cached = [pool.local_cache.expansion(site, entry) for site, entry in work]
    missing = {at: item for at, item in enumerate(work) if not cached[at]}
    sites = list(dict.fromkeys(site for site, _ in missing.values()))
    pool.expect(sites)
    # Imports come first. Else every thread would take a share of one trace, and wait for the same template.
    for site in sites[:MOST_IDLE_TEMPLATES]:
        pool.threads.submit(pool.template, site)
    futures = {at: _start(pool, site, entry) for at, (site, entry) in missing.items()}
    if progress and missing:
        progress.planned(len(missing))
    bindings = []
    for at, (site, entry) in enumerate(work):
        expansion = cached[at] or _finish(pool, site, entry, futures.pop(at))
        if progress and at in missing:
            progress.moved(1)
        bindings.append(traces.bindings_of(expansion, entry, site) if isinstance(expansion, Trace) else expansion)
    calls = (entry.call for _, entry in missing.values() if isinstance(entry, CallEntry))
    return bindings, sum(size(shape) for call in calls for shape in call.shapes)


def _start(pool: Pool, site: Site, entry: Entry) -> Sequence[Future[Any]]:
    if isinstance(entry, CallEntry):
        return traces.start_trace(pool, site, entry)
    return [pool.threads.submit(pool.ask, site, Expand(entry), Expansion)]


def _finish(pool: Pool, site: Site, entry: Entry, futures: Sequence[Future[Any]]) -> Sequence[Binding] | Trace:
    try:
        results = [future.result() for future in futures]
    except NotImportableError as error:
        at = next((setting.at for setting in entry.setup if setting.value == error.module), entry.kernel_at)
        return [Binding(problems=(with_log(Problem(at, str(error), error.remedy, error.code), error.log),))]
    except EndedError as ended:
        cause = f"importing `{entry.kernel}` {ended.describe(pool.timeout)}"
        remedy = "check that it can be imported with no GPU" if ended.code else "raise --timeout, or fix the module"
        problem = Problem(entry.kernel_at, cause, remedy, "import-failed")
        return [Binding(problems=(with_log(problem, ended.python + ended.native),))]
    if isinstance(entry, CallEntry):
        trace = traces.merge(results)
        if not trace.failures:
            pool.local_cache.keep_expansion(site, entry, replace(trace, inputs=None), trace.inputs)
        return trace
    expansion: Expansion = results[0]
    if not any(binding.problems for binding in expansion.bindings):
        pool.local_cache.keep_expansion(site, entry, expansion.bindings, expansion.inputs)
    return expansion.bindings
