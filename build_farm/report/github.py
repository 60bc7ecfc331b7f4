"""GitHub Actions output: annotations on the lines of a manifest or table, and a step summary."""

import os
from collections import Counter
from collections.abc import Iterator

from build_farm.model.errors import BuildFarmError, ManifestError, Position, listing
from build_farm.model.results import BuildResult, Plan
from build_farm.report import markdown, text
from build_farm.report.markdown import code

Outcome = BuildResult | Plan | BuildFarmError

# GitHub shows this many of each level for a step.
_MAX_ANNOTATIONS = 10
_MAX_MESSAGES = 4
# The characters that each part of a summary may take. A step may write 1 MiB.
_ROOM = 40_000
_STATUSES = ("built", "cached", "failed", "dropped")


def annotations(outcome: Outcome, workspace: str) -> Iterator[str]:
    """Yield a workflow command for each line that has errors, and then for each that has warnings."""
    levels: dict[str, dict[Position, list[tuple[str, str]]]] = {"error": {}, "warning": {}}
    for level, at, title, message in _notes(outcome):
        levels[level].setdefault(at, []).append((title, message))
    for level, lines in levels.items():
        for at, pairs in sorted(lines.items())[:_MAX_ANNOTATIONS]:
            file = os.path.relpath(os.path.realpath(at.file), os.path.realpath(workspace)) if at.line else ""
            properties = {"file": file, "line": str(at.line or ""), "title": pairs[0][0]}
            listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items() if value)
            yield f"::{level} {listed}::" + _escaped(listing((message for _, message in pairs), _MAX_MESSAGES, "\n"))
        if len(lines) > _MAX_ANNOTATIONS:
            count = f"{len(lines):,} lines have {level}s, and GitHub shows only {_MAX_ANNOTATIONS}"
            yield f"::notice title=more {level}s::{count}. See the step's summary and log."


def _escaped(value: str, also: str = "") -> str:
    return text.as_text(value).translate({ord(character): f"%{ord(character):02X}" for character in "%\r\n" + also})


def _notes(outcome: Outcome) -> Iterator[tuple[str, Position, str, str]]:
    """Yield the level, position, title and message of every error and warning."""
    if isinstance(outcome, ManifestError):
        yield from (("error", item.at, "manifest error", str(item)) for item in outcome.problems)
    elif isinstance(outcome, BuildFarmError):
        yield "error", Position("", 0), "build-farm", str(outcome)
    else:
        yield from (("warning", item.at, "manifest warning", str(item)) for item in outcome.warnings)
    for result in outcome.variants if isinstance(outcome, BuildResult) else ():
        if result.failure:
            level = "warning" if result.dropped_by else "error"
            yield level, result.variant.at, text.headline(result), text.failure_text(result)
        elif text.spill_count(result):
            yield "warning", result.variant.at, "spills", text.spill_line(result)


def summary_lines(outcome: Outcome) -> Iterator[str]:
    """Render the step summary, in Markdown."""
    if isinstance(outcome, ManifestError):
        title, problems = "", outcome.problems
        yield f"### build-farm: {text.counted(len(problems), 'manifest error')}"
    elif isinstance(outcome, BuildFarmError):
        title, problems = "", ()
        yield from ("### build-farm: error", "", markdown.block(str(outcome)))
    else:
        title, problems = "Warnings", outcome.warnings
        yield from _build(outcome) if isinstance(outcome, BuildResult) else _plan(outcome)
    rows = [(code(str(item.at)), code(item.cause), code(item.remedy)) for item in problems]
    yield from (*markdown.table(title, ("where", "what", "try"), rows, _ROOM), "")


def _plan(plan: Plan) -> Iterator[str]:
    planned = text.counted(len(plan.variants), "variant")
    yield f"### build-farm: {text.forecast_summary(plan) if plan.forecast else f'{planned} planned'}"
    rows = [(f"{count:,}", *map(code, rest)) for count, *rest in text.rebuild_rows(plan)]
    yield from markdown.table("", ("to compile", "entry", "targets", "because of"), rows, _ROOM)


def _build(result: BuildResult) -> Iterator[str]:
    yield from (f"### build-farm: {text.build_summary(result)}", "")
    yield from (f"- {code(name)} is {code(digest)}" for name, digest in result.releases.items())
    if result.failures:
        yield "No release was written."
    cells: dict[str, dict[str, Counter[str]]] = {}
    for item in result.variants:
        name = f"{item.variant.release} / {item.variant.name}"
        cells.setdefault(name, {}).setdefault(item.variant.target.name, Counter())[item.status] += 1
    targets = sorted({target for row in cells.values() for target in row})
    rows = [(code(name), *(_cell(row.get(t, Counter())) for t in targets)) for name, row in cells.items()]
    yield from markdown.table("", ("entry", *map(code, targets)), rows, _ROOM)
    for title, status in (("Failures", "failed"), ("Dropped", "dropped")):
        if blocks := [markdown.block(text.failure_text(item)) for item in result.variants if item.status == status]:
            yield from ("", f"#### {title}", "", *markdown.within(blocks, _ROOM))
    spills = [(code(str(item.variant.at)), code(text.spill_line(item))) for item in text.spilling(result)]
    yield from markdown.table("Spills", ("where", "what"), spills, 10_000)


def _cell(counts: Counter[str]) -> str:
    parts = {status: f"{counts[status]:,} {status}" for status in _STATUSES if counts[status]}
    return ", ".join(f"**{part}**" if status == "failed" else part for status, part in parts.items())
