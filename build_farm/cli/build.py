"""`build` and `plan`. Options are named after the API's parameters, and a command returns its exit code."""

from typing import Any

import click

from build_farm import api
from build_farm.api.build import DEFAULT_MEMORY_GIB, DEFAULT_TIMEOUT
from build_farm.cli.ci_reports import github_option, html_option, reporting_errors, write_reports
from build_farm.cli.output import emit, emit_error, json_option, store_option
from build_farm.report import json_output, text
from build_farm.report.progress import shown_progress

_manifests = click.argument("manifests", metavar="MANIFEST...", nargs=-1, required=True)
_targets = click.option("--target", "targets", metavar="TARGET", multiple=True, help="Only this target. Repeatable.")
_strict = click.option("--warnings-as-errors", is_flag=True, help="Exit with 2 on a warning about a manifest or table.")


@click.command()
@_manifests
@store_option
@_targets
@click.option("--only", metavar="VARIANT", help="Only the variant with this id, or the entry with this name.")
@click.option("--tag", metavar="TAG", help="Also point NAME:TAG at the release.")
@click.option("-j", "--jobs", type=int, help="Parallel compiles. Default: all usable cores.")
@click.option("--timeout", default=DEFAULT_TIMEOUT, metavar="SECONDS", show_default=True, help="Per compile.")
@click.option(
    "--memory", "memory_gib", default=DEFAULT_MEMORY_GIB, metavar="GIB", show_default=True, help="Per compile."
)
@click.option("--cache", metavar="REMOTE", help="A store to use as a shared build cache.")
@click.option("--cache-read-only", is_flag=True, help="Read from --cache, but never write to it.")
@click.option("--shard", metavar="I/N", help="Only fill the cache with part I of N, counted from 1.")
@click.option("--scheduler", metavar="ADDRESS", help="Compile on the Dask cluster of this scheduler.")
@_strict
@click.option("--junit", metavar="FILE", help="Write JUnit XML, with a test case for each variant.")
@html_option
@json_option
@github_option
def build(github: bool, junit: str | None, html: str | None, as_json: bool, **options: Any) -> int:
    """Compile and check every variant, and publish a release.

    A partial build (--target, --only or --shard) never moves the untagged NAME.
    """
    with reporting_errors(github, junit, html), shown_progress() as progress:
        result = api.build(**options, progress=progress)
    if as_json:
        emit_error("\n".join(text.build_lines(result)))
    emit(as_json, lambda: json_output.build_document(result), lambda: text.build_lines(result))
    code = write_reports(result, github, junit, html)
    return 1 if result.failures else code


@click.command()
@_manifests
@store_option
@click.option("--against", metavar="REF", help="The release to compare with. Default: the manifest's NAME.")
@_targets
@_strict
@json_option
@github_option
def plan(github: bool, as_json: bool, **options: Any) -> int:
    """List the variants without compiling them.

    If there is a store, also say which variants a build would compile, and which of their inputs changed.
    """
    with reporting_errors(github):
        result = api.plan(**options)
    emit(as_json, lambda: json_output.plan_document(result), lambda: text.plan_lines(result))
    return write_reports(result, github)


COMMANDS = (build, plan)
