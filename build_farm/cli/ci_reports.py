"""The options with which `build` and `plan` report to CI, also when they end in an error."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from build_farm import api
from build_farm.model.errors import BuildFarmError
from build_farm.model.results import BuildResult, Plan

Command = Callable[..., int]

junit_option = click.option("--junit", metavar="FILE", help="Write JUnit XML, with a case for each variant.")
html_option = click.option("--html", metavar="FILE", help="Write a report that opens in a browser.")
_github_option = click.option(
    "--github/--no-github",
    default=lambda: os.environ.get("GITHUB_ACTIONS") == "true",
    help="Annotate lines, and write the step summary. Default: on in GitHub Actions.",
)


def reported(command: Command) -> Command:
    """Takes `--github`, `--junit` and `--html`, and gives the command a function `report` to call with its result."""

    @_github_option
    @functools.wraps(command)
    def run(*, github: bool, junit: str | None = None, html: str | None = None, **arguments: Any) -> int:
        outcomes: list[BuildResult | Plan] = []
        try:
            code = command(report=outcomes.append, **arguments)
        except BuildFarmError as error:
            _write(error, github, junit, html)
            raise
        return code if all(_write(outcome, github, junit, html) for outcome in outcomes) else code or 2

    return run


def _write(outcome: BuildResult | Plan | BuildFarmError, github: bool, junit: str | None, html: str | None) -> bool:
    """A file that cannot be written must not hide the outcome, which has been or will be printed."""
    from build_farm.report.github import annotations
    from build_farm.report.text import as_text

    # The runner reads commands from standard error too, and standard output may be JSON.
    for line in annotations(outcome, os.environ.get("GITHUB_WORKSPACE") or ".") if github else ():
        click.echo(line, err=True)
    summary = os.environ.get("GITHUB_STEP_SUMMARY") if github else None
    try:
        if html or junit or summary:
            api.report(outcome, html=html, junit=junit, summary=summary)
    except BuildFarmError as error:
        click.echo(as_text(f"error: {error}"), err=True)
        return False
    return True
