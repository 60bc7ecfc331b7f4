"""Tracing `call:` entries on every core, and turning what was caught into bindings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from build_farm.model.encoding import canonical
from build_farm.model.errors import Problem, did_you_mean
from build_farm.model.manifest import MAX_VARIANTS, CallEntry
from build_farm.model.shapes import Box, Shape, show_shapes, shown_shapes, size
from build_farm.model.variants import Origin
from build_farm.toolchains.base import Binding, Bound
from build_farm.trace.results import Trace, TracedVariant, TraceFailure
from build_farm.workers import protocol
from build_farm.workers.diagnosis import ending
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError, Process

# Fewer points than this are not worth a process.
_LEAST_SHARE = 32


def start_trace(pool: Pool, site: protocol.Site, entry: CallEntry, seconds: float) -> list[Future[Trace]]:
    total = sum(map(size, entry.call.shapes))
    share = max(math.ceil(total / pool.jobs), _LEAST_SHARE)
    shares = [range(start, min(start + share, total)) for start in range(0, total, share)]
    return [pool.threads.submit(_trace_share, pool, site, entry, numbers, seconds) for numbers in shares]


def _trace_share(pool: Pool, site: protocol.Site, entry: CallEntry, numbers: range, seconds: float) -> Trace:
    merged = _Merger()
    stop = numbers.start
    worker: Process | None = None

    def step() -> Trace:
        nonlocal worker
        worker = worker if worker and worker.alive else pool.worker(site)
        return worker.ask(protocol.TraceCalls(entry, stop, numbers.stop), Trace, seconds)

    try:
        while stop < numbers.stop and len(merged.caught) <= MAX_VARIANTS:
            merged.add(trace := retried(step))
            stop = trace.stop
    except EndedError as ended:
        how = f"did not return within {seconds:g} s" if ended.code is None else ending(ended.code)
        said = "".join((ended.native or ended.python).strip().splitlines()[-1:])
        merged.add(
            Trace(stop, failures=[TraceFailure(f"the host function {how}", said, "mend it, or raise --timeout", {})])
        )
    finally:
        if worker and worker.alive:
            worker.end()
    return merged.result()


class _Merger:
    def __init__(self) -> None:
        self.caught: dict[str, TracedVariant] = {}
        self._groups: set[tuple[str, ...]] = set()
        self._failures: dict[str, TraceFailure] = {}
        self._inputs: dict[str, str] | None = {}

    def add(self, trace: Trace) -> None:
        keys = [canonical((item.kernel.module, item.kernel.source)) + item.specialization.key for item in trace.caught]
        for key, item in zip(keys, trace.caught, strict=True):
            _merge_boxes(self.caught.setdefault(key, item).boxes, item.boxes)
        for failure in trace.failures:
            _merge_boxes(self._failures.setdefault(failure.cause, failure).boxes, failure.boxes)
        self._groups.update(tuple(sorted(keys[at] for at in group)) for group in trace.groups)
        self._inputs = None if self._inputs is None or trace.inputs is None else trace.inputs | self._inputs

    def result(self) -> Trace:
        keys = sorted(self.caught, key=lambda key: (self.caught[key].point, key))
        place = {key: at for at, key in enumerate(keys)}
        groups = sorted(tuple(place[key] for key in group) for group in self._groups)
        return Trace(0, [self.caught[key] for key in keys], groups, list(self._failures.values()), self._inputs)


def merge(traces: Iterable[Trace]) -> Trace:
    """`traces` are in the order of their points."""
    merger = _Merger()
    for trace in traces:
        merger.add(trace)
    return merger.result()


def _merge_boxes(into: dict[int, Box], boxes: dict[int, Box]) -> None:
    for row, box in boxes.items() if into is not boxes else ():
        into.setdefault(row, Box()).merge(box)


def _shapes(boxes: dict[int, Box], entry: CallEntry) -> tuple[Shape, ...]:
    return tuple(shape for row in sorted(boxes) for shape in boxes[row].shapes(entry.call.shapes[row]))


def bindings_of(trace: Trace, entry: CallEntry, target: str) -> Sequence[Binding]:
    """One for each kernel that the entry launches."""
    problems = [_problem(failure, entry, target) for failure in trace.failures]
    if len(trace.caught) > MAX_VARIANTS:
        problems.append(Problem(entry.at, f"the entry yields over {MAX_VARIANTS:,} variants", "narrow `shapes`"))
    problems += _idle_fallbacks(trace, entry, target)
    if problems:
        return [Binding(problems=tuple(problems))]
    member_of: dict[int, list[int]] = {}
    for number, group in enumerate(trace.groups):
        for at in group:
            member_of.setdefault(at, []).append(number)
    by_kernel: dict[tuple[str, str], list[tuple[TracedVariant, Bound]]] = {}
    for at, item in enumerate(trace.caught):
        kernel, groups = item.kernel, member_of[at]
        shapes = _shapes(item.boxes, entry)
        origin = Origin(
            entry.name, item.specialization.chosen(kernel), kind="call", pre_hook=item.pre_hook, covers=shapes
        )
        optional = all(len(trace.groups[number]) > 1 for number in groups)
        fallbacks = tuple(
            Bound(
                own,
                Origin(entry.name, own.chosen(kernel), kind="call", covers=shapes, fallback=True),
                entry.at,
                point=item.point,
            )
            for own in item.fallbacks
        )
        bound = Bound(item.specialization, origin, entry.at, tuple(groups), optional, fallbacks, item.point)
        by_kernel.setdefault((kernel.module, kernel.source), []).append((item, bound))
    return [
        Binding(pairs[0][0].kernel, tuple(bound for _, bound in pairs), symbols=pairs[0][0].symbols)
        for pairs in by_kernel.values()
    ]


def _idle_fallbacks(trace: Trace, entry: CallEntry, target: str) -> Iterator[Problem]:
    """Only a FlyDSL launcher works out its own grid, so only it can take another config under its host code."""
    kernels = [item.kernel for item in trace.caught if item.kernel.toolchain == "flydsl"]
    known = [{*k.options, *(p.name for p in k.parameters if p.constexpr)} for k in kernels]
    for row in entry.fallbacks if trace.caught and target.startswith("gfx") else ():
        if not kernels:
            cause = f"{entry.name} on {target} launches no FlyDSL kernel, and a `call` entry has fallbacks for no other"
            yield Problem(row.at, cause, "remove `fallbacks`, or give this target an entry of its own")
        elif not any(names.issuperset(row.settings) for names in known):
            name = min(row.settings, key=lambda name: sum(name in names for names in known))
            cause = f"no FlyDSL kernel of {entry.name} takes all of this fallback, with its `{name}`"
            yield Problem(row.settings[name].at, cause, did_you_mean(name, set().union(*known)))


def _problem(failure: TraceFailure, entry: CallEntry, target: str) -> Problem:
    cause = f"{entry.name} on {target}: {failure.cause}" + (f": {failure.example}" if failure.example else "")
    if shapes := show_shapes(shown_shapes(_shapes(failure.boxes, entry))):
        cause += f"\n  shapes  {shapes}  ({sum(box.count for box in failure.boxes.values()):,} of them)"
    return Problem(entry.kernel_at, cause, failure.remedy)
