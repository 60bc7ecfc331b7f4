"""The options and the output functions that the commands share."""

import json
from collections.abc import Callable, Iterable

import click
import msgspec

from build_farm.report.text import as_text

store_option = click.option("--store", metavar="STORE", help="Default: $BUILD_FARM_STORE, then ./artifacts.")
trust_option = click.option(
    "--trust",
    metavar="KEYS",
    multiple=True,
    help="Require a signature from one of these keys. Default: $BUILD_FARM_TRUSTED_KEYS.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
html_option = click.option("--html", metavar="FILE", help="Write an HTML report.")


def store_command(run: Callable[..., int | None]) -> click.Command:
    """Declare a command that also takes `--store` and `--json`. It returns its exit code, or None for 0."""
    return json_option(store_option(click.command()(run)))


def emit(as_json: bool, document: Callable[[], object], lines: Callable[[], Iterable[str]]) -> None:
    """Print a result as JSON or as text. Only the form that is printed is computed."""
    click.echo(json.dumps(document(), default=msgspec.to_builtins) if as_json else as_text("\n".join(lines())))


def emit_error(message: str) -> None:
    """Print to standard error, with users' text escaped."""
    click.echo(as_text(message), err=True)
