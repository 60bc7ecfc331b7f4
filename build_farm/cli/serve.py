"""The commands that run a program, or check the machine that will."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

from build_farm import api
from build_farm.cli.output import emit, json_option, store_option, trust_option
from build_farm.model.errors import BuildFarmError
from build_farm.report import json_output, programs, text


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


_refs = click.argument("refs", metavar="REF...", nargs=-1, required=True)
_exact = click.option("--exact", is_flag=True, help="Never serve a less specialized variant.")
_allow = click.option("--allow", metavar="MODULE", multiple=True, help="Its kernels may compile. Repeatable.")
_allow_host_code = click.option(
    "--allow-host-code", is_flag=True, help="Use a release's host code even if no trusted key has signed it."
)
_no_cpp = click.option("--no-cpp-compiles", is_flag=True, help="Treat each C, C++, CUDA or HIP compile as a miss.")
_no_autotune = click.option("--no-autotune", is_flag=True, help="A launch that would time configs is a miss.")
_defer_warmup = click.option("--defer-warmup", is_flag=True, help="A warm-up misses only when its kernel is used.")


def _virtual_gpu(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that describe a virtual GPU. All but the first are named after the keys of `define_targets`."""
    for option in reversed(
        (
            click.option(
                "--native-op",
                "native_ops",
                metavar="NAME",
                multiple=True,
                help="A native module or op to stand in for. Repeatable.",
            ),
            click.option("--device-count", type=int, metavar="N", help="The number of GPUs. Default: 1."),
            click.option("--device-name", metavar="NAME", help="The product's name."),
            click.option("--compute-units", type=int, metavar="N", help="The CUs or SMs of each GPU."),
            click.option("--memory-gib", type=int, metavar="N", help="The memory of each GPU."),
            click.option("--runtime-version", metavar="VERSION", help="The version of ROCm or CUDA."),
        )
    ):
        command = option(command)
    return command


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@click.command(cls=_WithProgram)
@_refs
@store_option
@click.option("--on-miss", type=click.Choice(["error", "compile"]), help="`compile` logs a miss and goes on.")
@_exact
@_allow
@click.option("--preload", is_flag=True, help="Load everything before each device's first launch.")
@click.option("--miss-log", metavar="FILE", help="Add each miss to this recording.")
@click.option("--log-inexact", is_flag=True, help="Add each inexact hit to the miss log too.")
@_no_autotune
@_defer_warmup
@click.option("--metrics", is_flag=True, help="Export each kernel's counts through prometheus_client.")
@trust_option
@_allow_host_code
@_no_cpp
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
@click.option(
    "--target", "targets", metavar="TARGET", multiple=True, help="Run on a virtual GPU of this target. Repeatable."
)
@_virtual_gpu
@click.pass_obj
def record(program: list[str], /, to: str, targets: tuple[str, ...], native_ops: tuple[str, ...], **gpu: Any) -> int:
    """Record every variant and autotune winner that a program uses.

    With --target it needs no GPU: no kernel runs, and every autotune config is recorded.
    """
    try:
        recorded = api.record(program, to, targets=targets, native_ops=native_ops, gpu=_given(gpu))
    except OSError as error:
        raise _CannotRunError(program[0], error) from None
    click.echo(text.as_text("\n".join(programs.recorded_lines(recorded, to))), err=True)
    return recorded.exit_code


@click.command(cls=_WithProgram)
@_refs
@click.option(
    "--target", "targets", metavar="TARGET", multiple=True, required=True, help="The virtual GPU's. Repeatable."
)
@store_option
@_exact
@_allow
@_no_autotune
@_defer_warmup
@trust_option
@_allow_host_code
@_no_cpp
@_virtual_gpu
@json_option
@click.pass_obj
def check(program: list[str], /, refs: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Run a program on a virtual GPU, and list each launch that the releases would miss.

    Exits 1 if there is one; else 2 if the program failed or launched nothing.
    """
    gpu = {
        name: options.pop(name)
        for name in ("device_count", "device_name", "compute_units", "memory_gib", "runtime_version")
    }
    # An option that is not given keeps the value that the environment sets.
    given = {name: value for name, value in options.items() if value}
    try:
        checked = api.check(refs, program, **given, gpu=_given(gpu), stdout=sys.stderr if as_json else None)
    except OSError as error:
        raise _CannotRunError(program[0], error) from None
    emit(as_json, lambda: json_output.check_document(checked), lambda: programs.checked_lines(checked))
    return checked.exit_code


@click.command()
@click.argument("ref")
@store_option
@click.option("--python-path", metavar="DIR", multiple=True, help="Also look here for kernels' modules. Repeatable.")
@click.option("--no-sources", is_flag=True, help="Skip compilers and sources, which the loader does not need.")
@click.option("--fail-on-unchecked", is_flag=True, help="Exit with 1 also if a kernel could not be checked.")
@_allow_host_code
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


@click.command()
@store_option
@json_option
def doctor(store: str | None, as_json: bool) -> int:
    """Report the driver, GPUs, compilers and store that this machine has. Exits 1 if one has a problem."""
    diagnoses = api.doctor(store=store)
    emit(as_json, lambda: json_output.doctor_document(diagnoses), lambda: text.doctor_lines(diagnoses))
    return int(any(item.problem for item in diagnoses))


COMMANDS = (run, record, check, preflight, doctor)
