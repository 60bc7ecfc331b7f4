"""`build` and `plan`. A command returns its exit code."""

from collections.abc import Callable

import click

from build_farm import api
from build_farm.api.build import DEFAULT_MEMORY_GIB, DEFAULT_TIMEOUT
from build_farm.cli.ci_reports import html_option, junit_option, reported
from build_farm.cli.output import emit, json_option, store_option
from build_farm.model.results import BuildResult, Plan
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
@click.option("-j", "--jobs", type=int, help="Compiles at once. Default: all usable cores.")
@click.option("--timeout", default=DEFAULT_TIMEOUT, metavar="SECONDS", show_default=True, help="For each compile.")
@click.option("--memory", default=DEFAULT_MEMORY_GIB, metavar="GIB", show_default=True, help="For each compile.")
@click.option("--cache", metavar="REMOTE", help="A store whose build cache other machines share.")
@click.option("--cache-read-only", is_flag=True, help="Take from --cache, and add nothing to it.")
@click.option("--shard", metavar="I/N", help="Only fill the cache with part I of N, counted from 1.")
@click.option("--scheduler", metavar="ADDRESS", help="Compile on the Dask cluster of this scheduler.")
@_strict
@junit_option
@html_option
@json_option
@reported
def build(
    report: Callable[[BuildResult], None],
    manifests: tuple[str, ...],
    store: str | None,
    targets: tuple[str, ...],
    only: str | None,
    tag: str | None,
    jobs: int | None,
    timeout: float,
    memory: float,
    cache: str | None,
    cache_read_only: bool,
    shard: str | None,
    scheduler: str | None,
    warnings_as_errors: bool,
    as_json: bool,
) -> int:
    """Compile and check every variant, and publish a release.

    A build narrowed by --target, --only or --shard never moves the bare NAME.
    """
    with shown_progress() as progress:
        result = api.build(
            manifests,
            store=store,
            targets=targets,
            only=only,
            tag=tag,
            jobs=jobs,
            timeout=timeout,
            memory_gib=memory,
            warnings_as_errors=warnings_as_errors,
            cache=cache,
            cache_read_only=cache_read_only,
            shard=shard,
            scheduler=scheduler,
            progress=progress,
        )
    if as_json:
        click.echo(text.as_text("\n".join(text.build_lines(result))), err=True)
    emit(as_json, lambda: json_output.build_document(result), lambda: text.build_lines(result))
    report(result)
    return 1 if result.failures else 0


@click.command()
@_manifests
@store_option
@click.option("--against", metavar="REF", help="The release to compare with. Default: the manifest's NAME.")
@_targets
@_strict
@json_option
@reported
def plan(
    report: Callable[[Plan], None],
    manifests: tuple[str, ...],
    store: str | None,
    against: str | None,
    targets: tuple[str, ...],
    warnings_as_errors: bool,
    as_json: bool,
) -> int:
    """List the variants, and compile nothing.

    Where there is a store, also say which a build would compile, and which of their inputs changed.
    """
    planned = api.plan(manifests, store=store, against=against, targets=targets, warnings_as_errors=warnings_as_errors)
    emit(as_json, lambda: json_output.plan_document(planned), lambda: text.plan_lines(planned))
    report(planned)
    return 0


COMMANDS = (build, plan)
