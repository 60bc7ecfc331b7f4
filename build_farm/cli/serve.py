"""The commands that run on a machine with a GPU."""

import os
import signal
from typing import Any

import click

from build_farm import api
from build_farm.cli.output import emit, json_option, store_option, trust_option
from build_farm.model.errors import BuildFarmError
from build_farm.report import json_output, text


class _CannotRunError(BuildFarmError):
    def __init__(self, command: str, error: OSError) -> None:
        super().__init__(f"cannot run {command}: {error.strerror}")
        self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126  # The codes that a shell uses.


class _WithProgram(click.Command):
    """A command that stores all that follows `--`, the user's program, in the context's `obj`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.obj = args[cut + 1 :]
        if not ctx.obj and not {"-h", "--help"} & set(args):
            raise click.UsageError("Give the program after `--`, as in: -- python serve.py", ctx)
        return super().parse_args(ctx, args[:cut])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command(cls=_WithProgram)
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
@store_option
@click.option("--on-miss", type=click.Choice(["error", "compile"]), help="`compile` logs a miss and goes on.")
@click.option("--exact", is_flag=True, help="Never serve a less specialized variant.")
@click.option("--allow", metavar="MODULE", multiple=True, help="Its kernels may compile. Repeatable.")
@click.option("--preload", is_flag=True, help="Load everything before each device's first launch.")
@click.option("--miss-log", metavar="FILE", help="Add each miss to this recording.")
@click.option("--log-inexact", is_flag=True, help="Add each inexact hit to the miss log too.")
@trust_option
@click.pass_obj
def run(program: list[str], /, refs: tuple[str, ...], store: str | None, **settings: Any) -> None:
    """Run an unmodified program on releases, with no compiler."""
    # An option that is not given keeps the value that the environment sets.
    env = api.environment(refs, store, **{name: value for name, value in settings.items() if value})
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, env)
    except OSError as error:
        raise _CannotRunError(program[0], error) from None


@click.command(cls=_WithProgram)
@click.option("--to", required=True, metavar="FILE", help="The recording to write, or to add to.")
@click.pass_obj
def record(program: list[str], to: str) -> int:
    """Record every variant and autotune winner that a program uses."""
    try:
        recorded = api.record(program, to)
    except OSError as error:
        raise _CannotRunError(program[0], error) from None
    click.echo(text.as_text("\n".join(text.recorded_lines(recorded, to))), err=True)
    return recorded.exit_code


@click.command()
@click.argument("ref")
@store_option
@click.option("--python-path", metavar="DIR", multiple=True, help="Also look here for kernels' modules. Repeatable.")
@click.option("--no-sources", is_flag=True, help="Skip compilers and sources, which the loader does not need.")
@click.option("--fail-on-unchecked", is_flag=True, help="Exit with 1 also if a kernel could not be checked.")
@json_option
def preflight(ref: str, no_sources: bool, fail_on_unchecked: bool, as_json: bool, **options: Any) -> int:
    """Check that this machine's GPUs, compilers, settings and kernels match a release. Exits 1 if not.

    It imports modules and calls host functions that the release names, so use it on releases that you trust.
    """
    findings = api.preflight(ref, sources=not no_sources, **options)
    failing = ("mismatch", "unchecked") if fail_on_unchecked else ("mismatch",)
    is_ready = not any(finding.status in failing for finding in findings)
    emit(
        as_json,
        lambda: json_output.preflight_document(findings, is_ready),
        lambda: text.preflight_lines(findings, is_ready),
    )
    return int(not is_ready)


COMMANDS = (run, record, preflight)
