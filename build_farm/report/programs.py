"""The summaries of `record` and `check`."""

from collections.abc import Iterator
from textwrap import indent

from build_farm.model.results import Checked, Recorded, VirtualRun
from build_farm.report.text import counted


def recorded_lines(recorded: Recorded, file: str) -> Iterator[str]:
    for run in recorded.runs:
        yield from _run_lines(run, "What it launched is still recorded.")
    yield f"{file} holds {counted(recorded.variants, 'variant')} and {counted(recorded.winners, 'autotune winner')}."
    if recorded.unservable:
        yield "No release can serve these. To let them compile in production, name their modules with --allow:"
        yield from (f"  {kernel}: {why}" for kernel, why in recorded.unservable.items())
    if recorded.cpp_compiles:
        yield "These start a C++ compile. A `capture` entry covers one, and `run --no-cpp-compiles` refuses it:"
        yield from (f"  {function}: {what}" for function, what in recorded.cpp_compiles)


def checked_lines(checked: Checked) -> Iterator[str]:
    for miss in checked.misses:
        yield f"{miss.call_site}  {miss.error}: {indent(miss.message, '  ').lstrip()}"
    for run in checked.runs:
        yield from _run_lines(run, "Only what it launched is checked.")
    if checked.misses:
        yield f"{len(checked.misses):,} {'launch' if len(checked.misses) == 1 else 'launches'} would miss."
    else:
        yield "The check is incomplete." if checked.exit_code else "No launch would miss."


def _run_lines(run: VirtualRun, after_failure: str) -> Iterator[str]:
    yield f"On a virtual {run.target}, the command launched {counted(run.variants, 'variant')}."
    if run.exit_code:
        yield f"It exited with {run.exit_code}. No kernel ran, so a check of its results may fail. {after_failure}"
    if run.limits:
        yield "Limits on coverage, where a real GPU may lead to other launches:"
        yield from (f"  {limit}" for limit in run.limits)
