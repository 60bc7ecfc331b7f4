"""`build`, `plan` and `reproduce`. Their options are named after the API's parameters."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from build_farm import api
from build_farm.api.build import DEFAULT_MEMORY_GIB, DEFAULT_TIMEOUT
from build_farm.cli.output import emit, emit_error, html_option, store_command
from build_farm.model.errors import BuildFarmError
from build_farm.model.results import BuildResult, IncompletePlanError, Plan
from build_farm.report import json_output, text
from build_farm.report.progress import Display, shown_progress

_manifests = click.argument("manifests", metavar="MANIFEST...", nargs=-1, required=True)
_targets = click.option("--target", "targets", metavar="TARGET", multiple=True, help="Only this target. Repeatable.")
_only = click.option("--only", metavar="VARIANT", help="Only the variant with this id, or the entry with this name.")
_against = click.option("--against", metavar="REF", help="The release to compare with. Default: the manifest's NAME.")
_jobs = click.option("-j", "--jobs", type=int, help="Parallel compiles. Default: all usable cores.")
_timeout = click.option("--timeout", default=DEFAULT_TIMEOUT, metavar="SECONDS", show_default=True, help="Per compile.")
_memory = click.option(
    "--memory", "memory_gib", default=DEFAULT_MEMORY_GIB, metavar="GIB", show_default=True, help="Per compile."
)
_strict = click.option("--warnings-as-errors", is_flag=True, help="Exit with 2 on a warning about a manifest or table.")
_github = click.option(
    "--github/--no-github",
    default=lambda: os.environ.get("GITHUB_ACTIONS") == "true",
    help="Annotate lines, and write the step summary. Default: on in GitHub Actions.",
)


@store_command
@_manifests
@_targets
@_only
@click.option("--tag", metavar="TAG", help="Also point NAME:TAG at the release.")
@_jobs
@_timeout
@_memory
@click.option("--cache", metavar="REMOTE", help="A store to use as a shared build cache.")
@click.option("--cache-read-only", is_flag=True, help="Read from --cache, but never write to it.")
@click.option("--shard", metavar="I/N", help="Only fill the cache with part I of N, counted from 1.")
@click.option("--scheduler", metavar="ADDRESS", help="Compile on the Dask cluster of this scheduler.")
@_strict
@click.option("--junit", metavar="FILE", help="Write JUnit XML, with a test case for each variant.")
@html_option
@_github
def build(github: bool, junit: str | None, html: str | None, as_json: bool, **options: Any) -> int:
    """Compile and check every variant, and publish a release.

    A partial build (--target, --only or --shard) never moves the untagged NAME.
    """
    with _reporting_errors(github, junit, html), shown_progress() as progress:
        result = api.build(**options, all_variants=bool(as_json or github or junit or html), progress=progress)
    if as_json:
        emit_error("\n".join(text.build_lines(result)))
    emit(as_json, lambda: json_output.build_document(result), lambda: text.build_lines(result))
    code = _write_reports(result, github, junit, html)
    return 1 if result.failures else code


@store_command
@_manifests
@_against
@_targets
@_only
@click.option("-j", "--jobs", type=int, help="Parallel traces. Default: all usable cores.")
@click.option("--timeout", default=DEFAULT_TIMEOUT, metavar="SECONDS", show_default=True, help="Per import or call.")
@_strict
@_github
def plan(github: bool, as_json: bool, **options: Any) -> int:
    """List the variants without compiling them.

    If there is a store, also say which variants a build would compile, and which of their inputs changed.
    """
    try:
        with _reporting_errors(github), Display("planning", in_bytes=False) as progress:
            result = api.plan(**options, progress=progress)
    except IncompletePlanError as error:
        if not as_json:  # The error's document holds the plan.
            emit(False, dict, partial(text.plan_lines, error.plan))
        raise
    emit(as_json, lambda: json_output.plan_document(result), lambda: text.plan_lines(result))
    return _write_reports(result, github)


@store_command
@_manifests
@_against
@click.option("--sample", type=int, metavar="N", help="Only N variants, drawn at random. Default: all.")
@click.option("--seed", type=int, help="Draw the sample that this seed gives. Default: a new one, which is printed.")
@_targets
@_jobs
@_timeout
@_memory
def reproduce(as_json: bool, **options: Any) -> int:
    """Compile a release again with no cache, and compare the bytes. Exits 1 if any differ.

    It uses plain `triton.compile`, and writes nothing to the store.
    """
    with shown_progress() as progress:
        result = api.reproduce(**options, progress=progress)
    emit(as_json, lambda: json_output.reproduction_document(result), lambda: text.reproduction_lines(result))
    return int(bool(result.failures))


@contextmanager
def _reporting_errors(github: bool, junit: str | None = None, html: str | None = None) -> Iterator[None]:
    """Write the requested reports also when the command ends in an error."""
    try:
        yield
    except BuildFarmError as error:
        _write_reports(error, github, junit, html)
        raise


def _write_reports(
    outcome: BuildResult | Plan | BuildFarmError, github: bool, junit: str | None = None, html: str | None = None
) -> int:
    """Write the requested reports, and return an exit code. A failure is printed, so as not to hide the outcome."""
    from build_farm.report.github import annotations

    # The runner also reads commands from standard error, and standard output may be JSON.
    for line in annotations(outcome, os.environ.get("GITHUB_WORKSPACE") or ".") if github else ():
        click.echo(line, err=True)
    summary = os.environ.get("GITHUB_STEP_SUMMARY") if github else None
    try:
        if html or junit or summary:
            api.report(outcome, html=html, junit=junit, summary=summary)
    except BuildFarmError as error:
        emit_error(f"error: {error}")
        return error.exit_code
    return 0


COMMANDS = (build, plan, reproduce)
