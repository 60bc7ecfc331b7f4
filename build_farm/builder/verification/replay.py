"""Checks stored variants by calling their host functions on a virtual GPU, and running the front end."""

import os
from collections.abc import Sequence

from build_farm.builder.defaults import DEFAULT_MEMORY_GIB, DEFAULT_TIMEOUT
from build_farm.builder.options import JobLimits
from build_farm.builder.runner import Task, run_locally
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import NotImportableError, Position, listing
from build_farm.model.manifest import CallEntry
from build_farm.model.matching import differing_settings
from build_farm.model.targets import Target
from build_farm.model.values import value_key
from build_farm.model.variants import Built, Failed
from build_farm.serving.preflight import STALE, Check, speed_note
from build_farm.toolchains.base import SOURCE_CHANGED, Job
from build_farm.toolchains.registry import toolchains_for, why_reserved
from build_farm.trace.results import Trace
from build_farm.workers.machine import usable_cores
from build_farm.workers.pool import Pool
from build_farm.workers.processes import EndedError, clean_environment
from build_farm.workers.protocol import Site, TraceCalls

_LIMITS = JobLimits(DEFAULT_TIMEOUT, int(DEFAULT_MEMORY_GIB * 2**30))
_NOWHERE = Position("", 0)


def replayed(checks: Sequence[Check], targets: Sequence[Target], python_path: Sequence[str]) -> list[Check]:
    """Replay each check's host call in this machine's environment. Raises UsageError or OSError if no worker starts."""
    by_name, env = {target.name: target for target in targets}, _machine_environment()
    folders = tuple(map(os.path.abspath, [".", *python_path]))
    tasks = [_task(check, by_name[check.shard.target], env, folders) for check in checks]
    order = sorted(range(len(tasks)), key=lambda at: tasks[at][1].scope)
    with Pool(usable_cores(), _LIMITS.seconds, cached=False) as pool:
        finished = run_locally(pool, _LIMITS, [tasks[at] for at in order], lambda _, result: result)
        outcomes = {order[index]: result.outcome for index, result in finished}
        traces: dict[tuple[str, int], Trace] = {}
        return [_settled(check, outcomes[at], tasks[at], pool, traces) for at, check in enumerate(checks)]


def _machine_environment() -> dict[str, str]:
    """Less what makes a process a worker, and what would make it a served program."""
    ours = clean_environment("")
    return {
        name: value
        for name, value in os.environ.items()
        if not (name in ours or name.startswith("BUILD_FARM_") or why_reserved(name, value))
    }


def _task(check: Check, target: Target, env: dict[str, str], folders: tuple[str, ...]) -> Task:
    assert check.replay is not None
    (host, point), kernel, variant = check.replay, check.shard.kernel, check.variant
    entry = CallEntry(
        name="",
        at=_NOWHERE,
        kernel=host.function,
        kernel_at=_NOWHERE,
        targets=(target,),
        limits={},
        env={},
        call=host.call,
    )
    variables = tuple(sorted((name, text) for name, text in {**env, **check.finding.env}.items() if text is not None))
    imports = (host.setup, True, entry.module, host.native_ops)
    site = Site(variables, folders[0], folders, target, toolchains_for(entry.kind), *imports)
    scope = fingerprint(target.name, host, check.finding.env)
    what = (kernel.toolchain, host.function, kernel.source, variant.specialization)
    return site, Job(*what, replay=(entry, point), scope=scope, previous=variant.built, mode="check")


def _settled(
    check: Check, outcome: Built | Failed, task: Task, pool: Pool, traces: dict[tuple[str, int], Trace]
) -> Check:
    if isinstance(outcome, Built):
        return check.settled("ok", speed_note(check.finding.env))
    if outcome.ir_digest or (outcome.kind == "source" and outcome.cacheable):
        return check.settled("mismatch", STALE)
    if outcome != SOURCE_CHANGED:
        return check.unchecked(f"its replay failed: {outcome.cause}")
    # The call did not launch this variant, so see what it launches instead.
    site, job = task
    assert job.replay is not None
    entry, point = job.replay
    if (job.scope, point) not in traces:
        try:
            traces[job.scope, point] = pool.ask(site, TraceCalls(entry, point, point + 1, False), Trace)
        except EndedError as ended:
            return check.unchecked(f"the host function {ended.describe(pool.timeout)}")
        except NotImportableError as error:
            return check.unchecked(f"its replay failed: {error}")
    trace, built = traces[job.scope, point], job.specialization
    launches = [item.specialization for item in trace.variants if item.kernel.source == job.source]
    for launch in launches:
        names = differing_settings(built.knobs, launch.knobs)
        if names and value_key(launch.arguments) == value_key(built.arguments):
            return check.settled("unchecked", f"its host function launches it with another {listing(names)} here")
    is_launched = any(str(item.kernel) == str(check.shard.kernel) for item in trace.variants)
    if trace.failures and not is_launched:
        return check.unchecked(f"its replay failed: {trace.failures[0].cause}")
    if is_launched and not any(launch.program == built.program for launch in launches):
        return check.settled("mismatch", STALE)
    return check.settled("mismatch", f"{job.kernel} no longer launches what was built")
