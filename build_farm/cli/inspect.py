"""The commands that read releases. Their reports are imported on use, for a quick start."""

import click

from build_farm import api
from build_farm.cli.ci_reports import html_option
from build_farm.cli.output import emit, json_option, store_option
from build_farm.model.errors import StoreError
from build_farm.report import json_output, text


@click.command()
@click.argument("old")
@click.argument("new")
@store_option
@click.option("--old-store", metavar="STORE", help="The store of OLD. Default: that of --store.")
@click.option("--new-store", metavar="STORE", help="The store of NEW. Default: that of --store.")
@click.option("--fail-on-spills", is_flag=True, help="Exit with 1 if a variant spills more than the one in its place.")
@click.option("--fail-on-lost-coverage", is_flag=True, help="Exit with 1 if some shape is no longer served.")
@click.option(
    "--fail-outside", metavar="ENTRY", multiple=True, help="Exit with 1 if another entry changed. A glob; repeatable."
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for a comment on a pull request.")
@json_option
def diff(
    old: str,
    new: str,
    store: str | None,
    old_store: str | None,
    new_store: str | None,
    fail_on_spills: bool,
    fail_on_lost_coverage: bool,
    fail_outside: tuple[str, ...],
    markdown: bool,
    as_json: bool,
) -> int:
    """Compare two releases: what changed, why, and what got worse."""
    from build_farm.report import changes

    if markdown and as_json:
        raise click.UsageError("Give only one of --markdown and --json.")
    found = api.diff(
        old,
        new,
        store=store,
        old_store=old_store,
        new_store=new_store,
        fail_on_spills=fail_on_spills,
        fail_on_lost_coverage=fail_on_lost_coverage,
        fail_outside=fail_outside,
    )
    lines = changes.diff_markdown if markdown else changes.diff_lines
    emit(as_json, lambda: changes.diff_document(found), lambda: lines(found))
    for violation in found.violations if markdown or as_json else ():
        click.echo(text.as_text(f"failed: {violation}"), err=True)
    return int(bool(found.violations))


@click.command()
@click.argument("ref")
@click.argument("variant", required=False)
@store_option
@click.option("--target", metavar="TARGET", help="The target of VARIANT.")
@html_option
@json_option
def show(ref: str, variant: str | None, store: str | None, target: str | None, html: str | None, as_json: bool) -> int:
    """List a release's variants, or give one's launch data and assembly.

    VARIANT is an entry's name, an id from `plan`, or the start of a code object's digest.
    """
    if (html and variant) or (target and not variant):
        raise click.UsageError("--html goes with a whole release, and --target with a VARIANT.")
    if variant:
        from build_farm.report.variant import inspection_document, inspection_lines

        found = api.show_variant(ref, variant, store=store, target=target)
        emit(as_json, lambda: inspection_document(found), lambda: inspection_lines(found))
        return 0
    contents = api.show(ref, store=store)
    if html:
        api.report(contents, html=html)
    emit(as_json, lambda: json_output.contents_document(contents), lambda: text.contents_lines(contents))
    return 0


@click.command()
@click.argument("ref", required=False)
@store_option
@json_option
def verify(ref: str | None, store: str | None, as_json: bool) -> int:
    """Check every byte of a release, or of all, against its digest."""
    found = api.verify(ref, store=store)
    emit(as_json, lambda: json_output.verification_document(found), lambda: text.verification_lines(found))
    return StoreError.exit_code if found.damage else 0


@click.command()
@click.argument("ref")
@click.option("--to", required=True, metavar="DIR", help="The folder to write.")
@store_option
@json_option
def export(ref: str, to: str, store: str | None, as_json: bool) -> int:
    """Write plain .hsaco and .cubin files, and their launch data."""
    contents = api.export(ref, to, store=store)
    objects = {variant.built.digest for shard in contents.shards for variant in shard.variants}
    line = f"Wrote {text.counted(len(objects), 'code object')} and launch.json to {to}"
    emit(as_json, lambda: json_output.contents_document(contents), lambda: [line])
    return 0


COMMANDS = (diff, show, verify, export)
