"""The options and the output functions that the commands share."""

import json
from collections.abc import Callable, Iterable

import click

from build_farm.report.json_output import Document
from build_farm.report.text import as_text

store_option = click.option("--store", metavar="STORE", help="Default: $BUILD_FARM_STORE, then ./artifacts.")
trust_option = click.option(
    "--trust",
    metavar="KEYS",
    multiple=True,
    help="Require a signature from one of these keys. Default: $BUILD_FARM_TRUSTED_KEYS.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")


def emit(as_json: bool, document: Callable[[], Document], lines: Callable[[], Iterable[str]]) -> None:
    click.echo(json.dumps(document()) if as_json else as_text("\n".join(lines())))


def emit_error(message: str) -> None:
    """Print to standard error, with users' text escaped."""
    click.echo(as_text(message), err=True)
