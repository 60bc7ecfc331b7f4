"""For GitHub Actions: annotations on the line of the manifest or table, and a step summary."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator

from build_farm.model.errors import BuildFarmError, ManifestError, Position, Problem
from build_farm.model.results import BuildResult, Plan, VariantResult
from build_farm.report import markdown
from build_farm.report.text import (
    as_text,
    build_summary,
    counted,
    failure_lines,
    forecast_summary,
    headline,
    rebuild_rows,
    spill_line,
)

Outcome = BuildResult | Plan | BuildFarmError

_MOST_LINES = 50
_MOST_ON_A_LINE = 4
_STATUSES = ("built", "cached", "failed", "dropped")


def annotations(outcome: Outcome, workspace: str) -> Iterator[str]:
    """One workflow command for each line that has errors, and then for each that has warnings."""
    notes: dict[tuple[str, Position], list[tuple[str, str]]] = {}
    for level, at, title, message in _notes(outcome):
        notes.setdefault((level, at), []).append((title, message))
    for (level, at), own in sorted(notes.items())[:_MOST_LINES]:
        messages = list(dict.fromkeys(message for _, message in own))
        if len(messages) > _MOST_ON_A_LINE:
            messages[_MOST_ON_A_LINE:] = [f"and {len(messages) - _MOST_ON_A_LINE:,} more"]
        file = os.path.relpath(os.path.realpath(at.file), os.path.realpath(workspace)) if at.line else ""
        properties = {"file": file, "line": str(at.line or ""), "title": own[0][0]}
        listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items() if value)
        yield f"::{level} {listed}::" + _escaped("\n".join(messages))


def _escaped(text: str, also: str = "") -> str:
    return as_text(text).translate({ord(character): f"%{ord(character):02X}" for character in "%\r\n" + also})


def _notes(outcome: Outcome) -> Iterator[tuple[str, Position, str, str]]:
    if isinstance(outcome, ManifestError):
        yield from (("error", item.at, "manifest error", _said(item)) for item in outcome.problems)
    elif isinstance(outcome, BuildFarmError):
        yield "error", Position("", 0), "build-farm", str(outcome)
    else:
        yield from (("warning", item.at, "manifest warning", _said(item)) for item in outcome.warnings)
    for result in outcome.variants if isinstance(outcome, BuildResult) else ():
        if result.failure:
            level = "warning" if result.dropped_by else "error"
            yield level, result.variant.at, headline(result), "\n".join(failure_lines(result))
        elif result.built and result.built.resources.spills:
            yield "warning", result.variant.at, "spills", spill_line(result)


def _said(problem: Problem) -> str:
    """One that has no line may lie in no file of the repository, such as a store, so it says where it is."""
    return f"{problem.cause}\n  try     {problem.remedy}" if problem.at.line else str(problem)


def summary_lines(outcome: Outcome) -> Iterator[str]:
    """Well within the 1 MiB that a step may write."""
    if isinstance(outcome, ManifestError):
        yield f"### build-farm: {counted(len(outcome.problems), 'manifest error')}"
        yield from _problems("", outcome.problems)
    elif isinstance(outcome, BuildFarmError):
        yield from ("### build-farm: error", "", markdown.block(str(outcome)))
    else:
        yield from _build(outcome) if isinstance(outcome, BuildResult) else _plan(outcome)
        yield from _problems("Warnings", outcome.warnings)
    yield ""


def _problems(title: str, problems: Iterable[Problem]) -> Iterator[str]:
    rows = [[markdown.code(text) for text in (str(item.at), item.cause, item.remedy)] for item in problems]
    return markdown.table(title, ("where", "what", "try"), rows, 40_000)


def _plan(plan: Plan) -> Iterator[str]:
    planned = counted(len(plan.variants), "variant")
    yield f"### build-farm: {forecast_summary(plan) if plan.forecast else f'{planned} planned'}"
    rows = [(f"{count:,}", *map(markdown.code, rest)) for count, *rest in rebuild_rows(plan)]
    yield from markdown.table("", ("to compile", "entry", "targets", "because of"), rows, 40_000)


def _build(result: BuildResult) -> Iterator[str]:
    code = markdown.code
    yield from (f"### build-farm: {build_summary(result)}", "")
    yield from (f"- {code(name)} is {code(digest)}" for name, digest in result.releases.items())
    yield from ["No release was written."] * bool(result.failures)
    cells: dict[str, dict[str, Counter[str]]] = {}
    for own in result.variants:
        name = f"{own.variant.release} / {own.variant.name}"
        cells.setdefault(name, {}).setdefault(own.variant.target.name, Counter())[own.status] += 1
    targets = sorted({target for row in cells.values() for target in row})
    rows = [(code(name), *(_cell(row.get(t, Counter())) for t in targets)) for name, row in cells.items()]
    yield from markdown.table("", ("entry", *map(code, targets)), rows, 40_000)
    dropped = [own for own in result.variants if own.dropped_by]
    yield from _failures("Failures", result.failures)
    yield from _failures("Dropped", dropped)
    spilling = [own for own in result.variants if own.built and own.built.resources.spills and not own.failure]
    spills = [(code(str(own.variant.at)), code(spill_line(own))) for own in spilling]
    yield from markdown.table("Spills", ("where", "what"), spills, 10_000)


def _cell(counts: Counter[str]) -> str:
    parts = {status: f"{counts[status]:,} {status}" for status in _STATUSES if counts[status]}
    return ", ".join(f"**{text}**" if status == "failed" else text for status, text in parts.items())


def _failures(title: str, results: list[VariantResult]) -> Iterator[str]:
    yield from ("", f"#### {title}", "") if results else ()
    yield from markdown.within([markdown.block("\n".join(failure_lines(own))) for own in results], 40_000)
