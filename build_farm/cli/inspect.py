"""The commands that read releases. Their reports are imported on use, to keep start-up fast."""

from typing import Any

import click

from build_farm import api
from build_farm.cli.output import emit, emit_error, html_option, store_command
from build_farm.model.errors import StoreError
from build_farm.report import json_output, text


@store_command
@click.argument("old")
@click.argument("new")
@click.option("--old-store", metavar="STORE", help="The store of OLD. Default: that of --store.")
@click.option("--new-store", metavar="STORE", help="The store of NEW. Default: that of --store.")
@click.option("--fail-on-spills", is_flag=True, help="Exit with 1 if a variant spills more than the one it replaces.")
@click.option("--fail-on-lost-coverage", is_flag=True, help="Exit with 1 if some shape is no longer served.")
@click.option(
    "--fail-outside", metavar="ENTRY", multiple=True, help="Exit with 1 if another entry changed. A glob; repeatable."
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for a comment on a pull request.")
def diff(markdown: bool, as_json: bool, **options: Any) -> int:
    """Compare two releases: what changed, why, and what got worse."""
    from build_farm.report import changes

    if markdown and as_json:
        raise click.UsageError("Give only one of --markdown and --json.")
    result = api.diff(**options)
    lines = changes.diff_markdown if markdown else changes.diff_lines
    emit(as_json, lambda: changes.diff_document(result), lambda: lines(result))
    for violation in result.violations if markdown or as_json else ():
        emit_error(f"failed: {violation}")
    return 1 if result.violations else 0


@store_command
@click.argument("ref")
@click.argument("variant", required=False)
@click.option("--target", metavar="TARGET", help="The target of VARIANT.")
@html_option
def show(ref: str, variant: str | None, store: str | None, target: str | None, html: str | None, as_json: bool) -> None:
    """List a release's variants, or print one variant's launch data and assembly.

    VARIANT is an entry's name, an id from `plan`, or the start of a code object's digest.
    """
    if (html and variant) or (target and not variant):
        raise click.UsageError("--html cannot be used with a VARIANT, and --target needs one.")
    if variant:
        from build_farm.report.variant import inspection_document, inspection_lines

        result = api.show_variant(ref, variant, store=store, target=target)
        emit(as_json, lambda: inspection_document(result), lambda: inspection_lines(result))
        return
    contents = api.show(ref, store=store)
    if html:
        api.report(contents, html=html)
    emit(as_json, lambda: json_output.contents_document(contents), lambda: text.contents_lines(contents))


@store_command
@click.argument("ref", required=False)
def verify(ref: str | None, store: str | None, as_json: bool) -> int:
    """Check every byte of a release, or of all releases, against its digest."""
    result = api.verify(ref, store=store)
    emit(as_json, lambda: result, lambda: text.verification_lines(result))
    return StoreError.exit_code if result.damage else 0


@store_command
@click.argument("ref")
@click.option("--to", required=True, metavar="DIR", help="The folder to write.")
@click.option("--wheel", is_flag=True, help="Write a Python wheel for each target instead.")
@click.option("--target", "targets", metavar="TARGET", multiple=True, help="Only this target's wheel. Repeatable.")
@click.option("--wheel-version", metavar="VERSION", help="The wheels' version. Default: 0+r and the digest's start.")
def export(
    ref: str,
    to: str,
    store: str | None,
    wheel: bool,
    targets: tuple[str, ...],
    wheel_version: str | None,
    as_json: bool,
) -> None:
    """Write plain .hsaco and .cubin files and their launch data, or wheels."""
    if wheel:
        done = api.export_wheels(ref, to, store=store, targets=targets, version=wheel_version)
        emit(as_json, lambda: done, lambda: text.wheel_lines(done))
        return
    if targets or wheel_version is not None:
        raise click.UsageError("--target and --wheel-version need --wheel.")
    contents = api.export(ref, to, store=store)
    objects = {variant.built.digest for shard in contents.shards for variant in shard.variants}
    line = f"Wrote {text.counted(len(objects), 'code object')} and launch.json to {to}"
    emit(as_json, lambda: json_output.contents_document(contents), lambda: [line])


COMMANDS = (diff, show, verify, export)
