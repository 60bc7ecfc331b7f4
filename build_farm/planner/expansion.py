"""Asking the templates and workers what each entry comes to on each target."""

from collections.abc import Sequence

from build_farm.model.errors import Problem
from build_farm.model.manifest import CallEntry, Entry
from build_farm.model.shapes import size
from build_farm.planner import traces
from build_farm.toolchains.base import Binding
from build_farm.trace.results import Trace
from build_farm.workers import protocol
from build_farm.workers.diagnosis import ending
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError

Work = Sequence[tuple[protocol.Site, Entry]]


class Expander:
    def __init__(self, pool: Pool, seconds: float) -> None:
        # The points at which host code was called.
        self.traced = 0
        self._pool = pool
        self._seconds = seconds
        self._local_cache = pool.local_cache

    def bind(self, work: Work) -> list[Sequence[Binding]]:
        """For each item, a binding for each of its kernels."""
        pool = self._pool
        by_site: dict[protocol.Site, list[Entry]] = {}
        for site, entry in work:
            by_site.setdefault(site, []).append(entry)
        futures = {site: pool.threads.submit(self._prepare, site, entries) for site, entries in by_site.items()}
        prepared = {site: iter(future.result()) for site, future in futures.items()}
        known = [next(prepared[site]) for site, _ in work]
        shares = {
            at: traces.start_trace(pool, site, entry, self._seconds)
            for at, (site, entry) in enumerate(work)
            if known[at] is None and isinstance(entry, CallEntry)
        }
        bindings: list[Sequence[Binding]] = []
        for at, (site, entry) in enumerate(work):
            found = known[at]
            if not isinstance(entry, CallEntry):
                assert isinstance(found, list)
                bindings.append(found)
                continue
            if found is None:
                found = traces.merge(share.result() for share in shares.pop(at))
                self._local_cache.keep_trace(site, entry, by_site[site], found)
                self.traced += sum(map(size, entry.call.shapes))
            bindings.append(traces.bindings_of(found, entry, site.target.name) if isinstance(found, Trace) else found)
        return bindings

    def _prepare(self, site: protocol.Site, entries: Sequence[Entry]) -> list[list[Binding] | Trace | None]:
        """Each entry's bindings, or its remembered trace, or None where it has yet to be traced."""
        cached = [
            self._local_cache.trace(site, entry, entries)
            if isinstance(entry, CallEntry)
            else self._local_cache.bindings(site, entry, entries)
            for entry in entries
        ]
        if all(cached):  # Nothing needs importing unless something needs compiling.
            self._pool.loaded[site] = list(entries)
            return cached
        self._pool.installation(site.env)  # First, so that the compiler is hashed while it is imported.
        failures = [self._load(site, entry) for entry in entries]
        prepared: list[list[Binding] | Trace | None] = []
        for entry, failure, known in zip(entries, failures, cached, strict=True):
            if failure:
                prepared.append([Binding(problems=(failure,))])
            elif known or isinstance(entry, CallEntry):
                prepared.append(known)
            else:
                prepared.append(self._bind(site, entry, entries))
        return prepared

    def _load(self, site: protocol.Site, entry: Entry) -> Problem | None:
        pool, request = self._pool, protocol.Load(entry)
        try:
            problem = retried(lambda: pool.template(site).ask(request, protocol.Loaded, self._seconds)).problem
        except EndedError as ended:
            return self._ended(entry, "importing", ended)
        if problem is None:
            pool.loaded[site].append(entry)
        return problem

    def _bind(self, site: protocol.Site, entry: Entry, beside: Sequence[Entry]) -> list[Binding]:
        try:
            bound = retried(lambda: self._pool.template(site).ask(protocol.Bind(entry), protocol.Bound, self._seconds))
        except EndedError as ended:
            return [Binding(problems=(self._ended(entry, "reading", ended),))]
        self._local_cache.keep_bindings(site, entry, beside, bound)
        return list(bound.bindings)

    def _ended(self, entry: Entry, doing: str, ended: EndedError) -> Problem:
        if ended.code is None:
            cause = f"{doing} `{entry.kernel}` did not finish within {self._seconds:g} s"
            return Problem(entry.kernel_at, cause, "raise --timeout, or mend the module")
        said = (ended.native or (ended.python if ended.code > 0 else "")).strip().splitlines()[-1:]
        cause = ": ".join([f"{doing} `{entry.kernel}` failed: the process {ending(ended.code)}", *said])
        return Problem(entry.kernel_at, cause, "check that the module can be imported with no GPU")
