"""The commands that help to write a manifest."""

import json

import click

from build_farm import api
from build_farm.cli.output import emit, json_option
from build_farm.model.targets import DEFAULT_TARGETS
from build_farm.report import json_output, text
from build_farm.report.progress import shown_progress


@click.command()
@click.argument("module")
@click.option("--to", metavar="FILE", help="The manifest to write. Default: the module's name, with .yaml.")
@click.option(
    "--target",
    "targets",
    metavar="TARGET",
    multiple=True,
    default=DEFAULT_TARGETS,
    show_default=True,
    help="Repeatable.",
)
@click.option("--python-path", metavar="DIR", multiple=True, help="Also look here for modules. Repeatable.")
@json_option
def init(module: str, to: str | None, targets: tuple[str, ...], python_path: tuple[str, ...], as_json: bool) -> int:
    """Write a starter manifest for the kernels of a module, package or file.

    Types and constexprs are guessed from each kernel's source, and the guess is compiled to see that it builds.
    """
    with shown_progress(failures=False) as progress:
        starter = api.init(module, to=to, targets=targets, python_path=python_path, progress=progress)
    emit(as_json, lambda: json_output.starter_document(starter), lambda: text.starter_lines(starter))
    return int(not starter.entries)


@click.command()
def schema() -> int:
    """Print the JSON Schema of manifests, for an editor."""
    click.echo(json.dumps(api.schema(), indent=2))
    return 0


COMMANDS = (init, schema)
