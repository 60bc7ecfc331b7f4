"""All that a worker needs for a list of jobs. Only this module looks inside a site, a job or a pool."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.builder.dask.libraries import (
    Libraries,
    foreign_module,
    installed_folders,
    libraries_among,
    library_differences,
    value_differences,
)
from build_farm.builder.dask.mirror import Mirror, Sources, pack, split
from build_farm.builder.runner import Attempt, JobLimits, Jobs, Slot
from build_farm.model.errors import UsageError
from build_farm.model.manifest import CallEntry, Entry
from build_farm.model.variants import Failed
from build_farm.planner.plan import MIN_IMPORT_SECONDS
from build_farm.toolchains.base import Job
from build_farm.trace.results import Trace
from build_farm.workers import protocol
from build_farm.workers.diagnosis import ending
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError, module_path

E = TypeVar("E", bound=Entry)
Task = tuple[protocol.Site, Job]


class Payload(Struct):
    limits: JobLimits
    installations: list[tuple[protocol.Env, str, Any]]
    # The entries that each site's template imports.
    sites: list[tuple[protocol.Site, list[Entry]]]
    # The folders on the coordinator's own module path that hold sources, as an editable install does.
    module_path: list[str]
    sources: Sources
    libraries: Libraries


class Ran(Struct, tag=True):
    attempt: Attempt
    seconds: float


class Declined(Struct, tag=True):
    """The worker may have seen other sources than the coordinator, so its result says nothing about the kernel."""

    why: str


def payload_for(pool: Pool, limits: JobLimits, jobs: Jobs) -> Payload:
    by_site: dict[protocol.Site, list[Job]] = {}
    for site, job in jobs:
        by_site.setdefault(site, []).append(job)
    seconds = max(limits.seconds, MIN_IMPORT_SECONDS)
    used = pool.threads.map(lambda site: _inputs(pool, site, by_site[site], seconds), by_site)
    sites = [(site, pool.loaded[site]) for site in by_site]
    installed = installed_folders()
    own = [path for path in module_path() if os.path.isdir(path) and not f"{path}/".startswith(installed)]
    roots = {*own, *(root for site, entries in sites for root in _roots(site, entries))}
    inputs = set(map(split, set().union(*used)))
    sources = pack(inputs, roots, (path for _, job in jobs for path in job.files.values()))
    installations = [(*pair, pool.installation(*pair)) for pair in {(site.env, job.toolchain) for site, job in jobs}]
    holding = [path for path in dict.fromkeys(own) if any(file.startswith(f"{path}/") for file in sources.files)]
    return Payload(
        limits, installations, sites, holding, sources, libraries_among(path for how, path in inputs if how == "read")
    )


def _roots(site: protocol.Site, entries: list[Entry]) -> Iterator[str]:
    yield from (site.folder, *site.python_path)
    names = (*site.setup, *(entry.kernel for entry in entries))
    yield from (os.path.dirname(os.path.normpath(name)) for name in names if os.path.isabs(name))


def _inputs(pool: Pool, site: protocol.Site, jobs: list[Job], seconds: float) -> list[str]:
    """What the site's imports used, and what the host functions use that these jobs will call."""
    calls = {(job.replay[0].at, job.replay[0].name, job.replay[1]): job.replay for job in jobs if job.replay}

    def dry_run(calls: Iterable[tuple[CallEntry, int]]) -> list[str]:
        worker = pool.worker(site)
        for entry, point in calls:
            worker.ask(protocol.TraceCalls(entry, point, point + 1, with_inputs=False), Trace, seconds)
        inputs = worker.ask(protocol.Used(), list[str], seconds)
        worker.end()
        return inputs

    # A host function that kills its process must fail its own job, as in a local build, and not the whole build.
    for tried in (list(calls.values()), []):
        with contextlib.suppress(EndedError):
            return retried(partial(dry_run, tried))
    return []


class RemotePool:
    """A kit, set up on a worker. Its methods may be called from several threads."""

    def __init__(self, payload: Payload, folder: str) -> None:
        self._mirror = Mirror(payload.sources, folder)
        self._payload = replace(payload, sources=Sources())
        self._prepared: set[protocol.Site] = set()
        self._idle: list[Slot] = []
        self._pool = Pool(1)
        for site, entries in payload.sites:
            self._pool.loaded[self._site(site)] = list(map(self._entry, entries))

    def close(self) -> None:
        """Ends every process. A thread that is in `run` gets an exception."""
        self._pool.__exit__()

    def objection(self) -> str:
        """Why this machine might not give the coordinator's bytes. Empty if it will."""
        for env, toolchain, expected in self._payload.installations:
            if differences := value_differences(self._pool.installation(env, toolchain), expected):
                return f"it has another toolchain: {differences}"
        if differences := library_differences(self._payload.libraries):
            return f"it has other versions of libraries that the kernels import: {differences}"
        return ""

    def run(self, site: protocol.Site, job: Job) -> Ran | Declined:
        site = self._site(site)
        self._prepare(site)
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = Slot(self._pool, self._payload.limits, watching=True)
        started = time.monotonic()
        attempt = slot.run(site, self._job(job))
        if unsent := self._mirror.unsent(slot.used):
            slot.retire()
        self._idle.append(slot)
        outcome = attempt.outcome
        if unsent:
            return Declined(f"the compile used {unsent}, which no import or host function had used")
        if isinstance(outcome, Failed) and (outcome.kind == "source" or not outcome.cacheable):
            return Declined(self._mirror.original(outcome.cause))
        if isinstance(outcome, Failed):
            text = self._mirror.original(msgspec.json.encode(attempt).decode())
            attempt = msgspec.json.decode(text, type=Attempt)
        return Ran(attempt, time.monotonic() - started)

    def _prepare(self, site: protocol.Site) -> None:
        """Raises UsageError: what goes wrong with an import is this machine's fault, not the job's."""
        if site in self._prepared:
            return
        try:
            inputs = self._pool.template(site).ask(protocol.Used(), list[str], MIN_IMPORT_SECONDS)
        except EndedError as ended:
            how = "timed out" if ended.code is None else ending(ended.code)
            raise UsageError(f"its process {how} while it imported the kernels") from None
        if module := foreign_module(self._mirror.read_outside(inputs), self._payload.libraries):
            raise UsageError(f"it imports {module} for the kernels, and this machine does not")
        self._prepared.add(site)

    def _site(self, site: protocol.Site) -> protocol.Site:
        python_path = tuple(map(self._mirror.path, (*site.python_path, *self._payload.module_path)))
        return replace(site, folder=self._mirror.path(site.folder), python_path=python_path)

    def _job(self, job: Job) -> Job:
        files = {digest: self._mirror.path(path) for digest, path in job.files.items()}
        replay = job.replay and (self._entry(job.replay[0]), job.replay[1])
        return replace(job, kernel=self._name(job.kernel), files=files, replay=replay)

    def _entry(self, entry: E) -> E:
        setup = tuple(replace(module, value=self._name(module.value)) for module in entry.setup)
        return replace(entry, kernel=self._name(entry.kernel), setup=setup)

    def _name(self, name: str) -> str:
        return self._mirror.path(name) if os.path.isabs(name) else name
