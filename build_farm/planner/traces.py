"""Traces `call` entries on every core, and turns their launches into bindings."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from build_farm.model.encoding import canonical
from build_farm.model.errors import Problem, did_you_mean, listing
from build_farm.model.manifest import MAX_VARIANTS, CallEntry, Entry
from build_farm.model.results import Limit, variant_id
from build_farm.model.shapes import Box, Shape, show_shapes, shown_shapes, size
from build_farm.model.variants import Origin
from build_farm.planner.logs import with_log
from build_farm.planner.winners import with_winners
from build_farm.toolchains.base import Binding, Bound
from build_farm.toolchains.registry import TOOLCHAINS, toolchain_named
from build_farm.trace.results import Trace, TracedVariant, TraceFailure
from build_farm.workers import protocol
from build_farm.workers.pool import Pool, retried
from build_farm.workers.processes import EndedError, Process

# Fewer points than this are not worth a process.
_LEAST_SHARE = 32


def start_trace(pool: Pool, site: protocol.Site, entry: CallEntry) -> list[Future[Trace]]:
    total = sum(map(size, entry.call.shapes))
    share = max(math.ceil(total / pool.jobs), _LEAST_SHARE)
    shares = [range(start, min(start + share, total)) for start in range(0, total, share)]
    return [pool.threads.submit(_trace_share, pool, site, entry, numbers) for numbers in shares]


def _trace_share(pool: Pool, site: protocol.Site, entry: CallEntry, numbers: range) -> Trace:
    pool.template(site)  # If the imports fail, the host function is not to blame.
    merged = _Merger()
    stop = numbers.start
    worker: Process | None = None

    def step() -> Trace:
        nonlocal worker
        worker = worker if worker and worker.alive else pool.worker(site)
        return worker.ask(protocol.TraceCalls(entry, stop, numbers.stop), Trace, pool.timeout)

    try:
        while stop < numbers.stop and len(merged.variants) <= MAX_VARIANTS:
            merged.add(trace := retried(step))
            stop = trace.stop
    except EndedError as ended:
        remedy = "fix it, or raise --timeout" if ended.code is None else "see the log for where it ended"
        cause = f"the host function {ended.describe(pool.timeout)}"
        failure = TraceFailure(cause, "", remedy, {}, ended.python + ended.native)
        merged.add(Trace(stop, failures=[failure]))
    finally:
        if worker:
            worker.end()
    return merged.result()


class _Merger:
    def __init__(self) -> None:
        self.variants: dict[str, TracedVariant] = {}
        self._groups: set[tuple[str, ...]] = set()
        self._failures: dict[str, TraceFailure] = {}
        self._limits: set[Limit] = set()
        self._inputs: dict[str, str] | None = {}

    def add(self, trace: Trace) -> None:
        keys = [
            canonical((item.kernel.module, item.kernel.source)) + item.specialization.key for item in trace.variants
        ]
        for key, item in zip(keys, trace.variants, strict=True):
            _merge_boxes(self.variants.setdefault(key, item).boxes, item.boxes)
        for failure in trace.failures:
            _merge_boxes(self._failures.setdefault(failure.cause, failure).boxes, failure.boxes)
        self._limits.update(trace.limits)
        self._groups.update(tuple(sorted(keys[at] for at in group)) for group in trace.groups)
        self._inputs = None if self._inputs is None or trace.inputs is None else trace.inputs | self._inputs

    def result(self) -> Trace:
        keys = sorted(self.variants, key=lambda key: (self.variants[key].point, key))
        place = {key: at for at, key in enumerate(keys)}
        groups = sorted(tuple(place[key] for key in group) for group in self._groups)
        variants, failures = [self.variants[key] for key in keys], list(self._failures.values())
        return Trace(0, variants, groups, failures, self._inputs, sorted(self._limits))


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


def bindings_of(trace: Trace, entry: Entry, site: protocol.Site) -> Sequence[Binding]:
    """One binding for each kernel that the entry launches."""
    assert isinstance(entry, CallEntry)
    target = site.target.name
    problems = [_problem(failure, entry, target) for failure in trace.failures]
    if len(trace.variants) > MAX_VARIANTS:
        problems.append(
            Problem(entry.at, f"the entry yields over {MAX_VARIANTS:,} variants", "narrow `shapes`", "over-limit")
        )
    problems += _unused_fallbacks(trace, entry, target)
    if problems:
        return [Binding(problems=tuple(problems))]
    member_of: dict[int, list[int]] = {}
    for number, group in enumerate(trace.groups):
        for at in group:
            member_of.setdefault(at, []).append(number)
    by_kernel: dict[tuple[str, str], list[tuple[TracedVariant, Bound]]] = {}
    ordinals = _ordinals(trace.variants, entry)
    for at, item in enumerate(trace.variants):
        kernel, groups = item.kernel, member_of[at]
        shapes = _shapes(item.boxes, entry)
        config = item.specialization.chosen(kernel)
        origin = Origin(entry.name, config, entry.kind, covers=shapes, ordinal=ordinals[at], point=item.point)
        fallbacks = tuple(
            Bound(other, replace(origin, config=other.chosen(kernel), fallback=True), entry.at)
            for other in item.fallbacks
        )
        optional = all(len(trace.groups[number]) > 1 for number in groups)
        origin = replace(origin, pre_hook=item.pre_hook)
        bound = Bound(item.specialization, origin, entry.at, tuple(groups), optional, fallbacks)
        by_kernel.setdefault((kernel.module, kernel.source), []).append((item, bound))
    bindings = [
        Binding(
            pairs[0][0].kernel,
            tuple(bound for _, bound in pairs),
            symbols=pairs[0][0].symbols,
            warnings=tuple(_warning(limit, entry) for limit in trace.limits),
            gaps=tuple(sorted({gap for item, _ in pairs for gap in item.gaps})),
            tuner=next(filter(None, (item.tuner for item, _ in pairs)), None),
        )
        for pairs in by_kernel.values()
    ]
    return with_winners(bindings, entry, target)


def _ordinals(variants: Sequence[TracedVariant], entry: CallEntry) -> dict[int, int]:
    """Number the variants that differ only in their source by launch order, which outlives an edit."""
    counts, ordinals = Counter[str](), {}
    for at, item in sorted(enumerate(variants), key=lambda pair: (pair[1].point, pair[1].order)):
        name = variant_id("", "", item.kernel, item.specialization, Origin("", {}, entry.kind))
        ordinals[at] = counts[name]
        counts[name] += 1
    return ordinals


def _unused_fallbacks(trace: Trace, entry: CallEntry, target: str) -> Iterator[Problem]:
    kernels = [item.kernel for item in trace.variants if toolchain_named(item.kernel.toolchain).has_fallbacks_in_calls]
    titles = listing((spec.title for spec in TOOLCHAINS.values() if spec.has_fallbacks_in_calls), separator=" or ")
    known = [{*k.options, *(p.name for p in k.parameters if p.constexpr)} for k in kernels]
    for row in entry.fallbacks if trace.variants and target.startswith("gfx") else ():
        if not kernels:
            cause = (
                f"{entry.name} on {target} launches no {titles} kernel, and only those can fall back in a `call` entry"
            )
            yield Problem(row.at, cause, "remove `fallbacks`, or give this target an entry of its own", "unused")
        elif not any(names.issuperset(row.settings) for names in known):
            name = min(row.settings, key=lambda name: sum(name in names for names in known))
            cause = f"no {titles} kernel of {entry.name} takes all of this fallback, with its `{name}`"
            yield Problem.of(
                "unknown-key", row.settings[name].at, cause, did_you_mean(name, set().union(*known)), name=name
            )


def _problem(failure: TraceFailure, entry: CallEntry, target: str) -> Problem:
    cause = f"{entry.name} on {target}: {failure.cause}" + (f": {failure.example}" if failure.example else "")
    if shapes := show_shapes(shown_shapes(_shapes(failure.boxes, entry))):
        cause += f"\n  shapes  {shapes}  ({sum(box.count for box in failure.boxes.values()):,} of them)"
    return with_log(Problem(entry.kernel_at, cause, failure.remedy, "trace-failed"), failure.log)


def _warning(limit: Limit, entry: CallEntry) -> Problem:
    remedy = "if other launches depend on it, list the values under `data`, or record on a real GPU"
    return Problem.of("not-covered", entry.kernel_at, f"{entry.name}: {limit}", remedy, call_site=limit.call_site)
