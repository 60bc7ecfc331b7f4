"""All that a Dask worker needs for a list of jobs: packed by the coordinator, and unpacked by the worker."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from build_farm.builder.dask import libraries
from build_farm.builder.dask.inputs import JobInputs, reported
from build_farm.builder.dask.mirror import Mirror, Sources, pack, split
from build_farm.builder.options import JobLimits
from build_farm.builder.runner import Slot, Task
from build_farm.model.errors import NotImportableError, UsageError
from build_farm.model.manifest import CallEntry
from build_farm.model.variants import Failed
from build_farm.toolchains.base import Installation, Job, JobResult
from build_farm.trace.results import Trace
from build_farm.workers import protocol
from build_farm.workers.machine import module_path
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError


class Payload(Struct):
    limits: JobLimits
    installations: list[tuple[protocol.Env, str, Installation]]
    sites: list[protocol.Site]
    # The folders on the coordinator's own module path that hold sources, as an editable install does.
    module_path: list[str]
    sources: Sources
    imported: libraries.Libraries


def payload_for(pool: Pool, limits: JobLimits, tasks: Sequence[Task]) -> tuple[Payload, JobInputs]:
    by_scope: dict[tuple[protocol.Site, str], list[Job]] = {}
    for site, job in tasks:
        by_scope.setdefault((site, job.scope), []).append(job)
    sites = list(dict.fromkeys(site for site, _ in by_scope))
    pool.expect(sites)
    used = list(pool.threads.map(lambda key: _dry_run(pool, key[0], by_scope[key]), by_scope))
    inputs = {split(item) for dry_run in used for item in dry_run.items}
    installed = libraries.installed_folders()
    editable = [path for path in module_path() if os.path.isdir(path) and not f"{path}/".startswith(installed)]
    roots = {*editable, *(root for site in sites for root in _roots(site))}
    sources = pack(inputs, roots, (path for _, job in tasks for path in job.files.values()))
    installations = [(*pair, pool.installation(*pair)) for pair in {(site.env, job.toolchain) for site, job in tasks}]
    in_use = [path for path in dict.fromkeys(editable) if any(file.startswith(f"{path}/") for file in sources.files)]
    imported = libraries.libraries_among(path for how, path in inputs if how == "read")
    states = {scope: dry_run.states for (_, scope), dry_run in zip(by_scope, used, strict=True)}
    return Payload(limits, installations, sites, in_use, sources, imported), JobInputs(states)


def _roots(site: protocol.Site) -> Iterator[str]:
    yield from (site.folder, *site.python_path)
    yield from (os.path.dirname(os.path.normpath(name)) for name in (*site.setup, site.module) if os.path.isabs(name))


def _dry_run(pool: Pool, site: protocol.Site, jobs: list[Job]) -> protocol.UsedInputs:
    """List the files that the site's imports use, and those of the host functions that these jobs will call."""
    calls = {(job.replay[0].at, job.replay[0].name, job.replay[1]): job.replay for job in jobs if job.replay}

    def run(calls: Iterable[tuple[CallEntry, int]]) -> protocol.UsedInputs:
        worker = pool.worker(site)
        for entry, point in calls:
            worker.ask(protocol.TraceCalls(entry, point, point + 1, with_inputs=False), Trace, pool.timeout)
        inputs = worker.ask(protocol.Used(), protocol.UsedInputs, pool.timeout)
        worker.end()
        return inputs

    # A host function that kills its process must fail its own job, as in a local build, and not the whole build.
    for tried in (list(calls.values()), []):
        with contextlib.suppress(EndedError, NotImportableError):
            return retried(partial(run, tried))
    return protocol.UsedInputs([], None)


class RemotePool:
    """A payload, unpacked on a Dask worker. Its methods may be called from several threads."""

    def __init__(self, payload: Payload, folder: str) -> None:
        self._mirror = Mirror(payload.sources, folder)
        self._payload = replace(payload, sources=Sources())
        self._checked: set[protocol.Site] = set()
        self._idle: list[Slot] = []
        self._pool = Pool(1, payload.limits.seconds)

    def close(self) -> None:
        """Ends every process. A thread that is in `run` gets an exception."""
        self._pool.__exit__()

    def incompatibility(self) -> str:
        """Say why this machine might not give the coordinator's bytes. Empty if it will."""
        for env, toolchain, expected in self._payload.installations:
            installations = (self._pool.installation(env, toolchain), expected)
            there, here = (asdict(item.toolchain) | {"native code": item.native} for item in installations)
            if differing := [
                f"{k} is {there[k]:.19} there and {here[k]:.19} here" for k in here if there[k] != here[k]
            ]:
                return f"it has another toolchain: {toolchain} {'; '.join(differing)}"
        self._pool.expect(map(self._site, self._payload.sites))
        if differences := libraries.library_differences(self._payload.imported):
            return f"it has other versions of libraries that the kernels import: {differences}"
        return ""

    def run(self, site: protocol.Site, job: Job) -> JobResult | str:
        """Run a job, or say why it is left to the coordinator: this worker may have seen other sources."""
        site = self._site(site)
        try:
            self._check_imports(site)
        except NotImportableError as error:
            return self._mirror.original(str(error))
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = Slot(self._pool, self._payload.limits, watching=True)
        result = slot.run(site, self._job(job))
        if unsent := self._mirror.unsent(slot.used):
            slot.retire()
        self._idle.append(slot)
        if unsent:
            return f"the compile used {unsent}, which no import or host function had used"
        result = replace(result, inputs=result.inputs and reported(result.inputs, self._mirror))
        if not isinstance(failure := result.outcome, Failed):
            return result
        # A fault of this machine is among these, so the coordinator compiles the job again.
        if failure.kind == "source" or not (failure.cacheable or failure.kind in ("timeout", "memory")):
            return self._mirror.original(failure.cause)
        return msgspec.json.decode(self._mirror.original(msgspec.json.encode(result).decode()), type=JobResult)

    def _check_imports(self, site: protocol.Site) -> None:
        """Import the site's modules. A crash is this machine's fault and not the job's, so it raises UsageError."""
        if site in self._checked:
            return
        try:
            inputs = self._pool.ask(site, protocol.Used(), protocol.UsedInputs).items
        except EndedError as ended:
            raise UsageError(f"importing the kernels {ended.describe(self._pool.timeout)}") from None
        if module := libraries.foreign_module(self._mirror.read_outside(inputs), self._payload.imported):
            raise UsageError(f"it imports {module} for the kernels, and this machine does not")
        self._checked.add(site)

    def _site(self, site: protocol.Site) -> protocol.Site:
        python_path = tuple(map(self._mirror.path, (*site.python_path, *self._payload.module_path)))
        site = replace(site, setup=tuple(map(self._name, site.setup)), module=self._name(site.module))
        return self._pool.located(replace(site, folder=self._mirror.path(site.folder), python_path=python_path))

    def _job(self, job: Job) -> Job:
        files = {digest: self._mirror.path(path) for digest, path in job.files.items()}
        replay = job.replay and (replace(job.replay[0], kernel=self._name(job.kernel)), job.replay[1])
        return replace(job, kernel=self._name(job.kernel), files=files, replay=replay)

    def _name(self, name: str) -> str:
        return self._mirror.path(name) if os.path.isabs(name) else name
