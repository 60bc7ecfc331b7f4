"""The CI reports of `build` and `plan`, which are also written when the command ends in an error."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import click

from build_farm import api
from build_farm.cli.output import emit_error
from build_farm.model.errors import BuildFarmError
from build_farm.model.results import BuildResult, Plan

html_option = click.option("--html", metavar="FILE", help="Write an HTML report.")
github_option = click.option(
    "--github/--no-github",
    default=lambda: os.environ.get("GITHUB_ACTIONS") == "true",
    help="Annotate lines, and write the step summary. Default: on in GitHub Actions.",
)


@contextmanager
def reporting_errors(github: bool, junit: str | None = None, html: str | None = None) -> Iterator[None]:
    try:
        yield
    except BuildFarmError as error:
        write_reports(error, github, junit, html)
        raise


def write_reports(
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
