"""The `build-farm` command: parse, call one function of the API, render."""

import atexit
import gc
import signal
import sys
from typing import NoReturn

import click

from build_farm.cli import build, init, inspect, serve, store
from build_farm.cli.completion import complete_values, completion
from build_farm.cli.examples import add_examples
from build_farm.cli.output import emit, emit_error
from build_farm.model.errors import BuildFarmError, ManifestError, UsageError
from build_farm.report.json_output import error_document
from build_farm.report.text import counted


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="build-farm")
def commands() -> None:
    """Compile GPU kernels ahead of time, and keep them in a store.

    Exit codes: 0 success; 1 a variant or a check failed; 2 bad usage or manifest; 3 a store is damaged, untrusted
    or unreachable.
    """


for _command in (*build.COMMANDS, *inspect.COMMANDS, *store.COMMANDS, *serve.COMMANDS, *init.COMMANDS, completion):
    commands.add_command(_command)
    add_examples(_command)
    complete_values(_command)
add_examples(commands)


class _InterruptedError(BuildFarmError):
    exit_code = 130


def main() -> NoReturn:
    arguments = sys.argv[1:]
    # A CI job is cancelled with SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A build makes millions of objects and almost no cycles, so collect rarely, and never at exit.
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)
    try:
        sys.exit(commands.main(arguments, prog_name="build-farm", standalone_mode=False))
    except click.ClickException as usage:
        usage.show()
        error: BuildFarmError = UsageError(usage.format_message())
    except (click.Abort, KeyboardInterrupt):
        error = _InterruptedError("interrupted; finished work is kept")
        emit_error(str(error))
    except ManifestError as invalid:
        error = invalid
        emit_error(f"{error}\n{counted(len(invalid.problems), 'manifest error')}")
    except BuildFarmError as raised:
        error = raised
        emit_error(f"error: {error}")
    except OSError as failure:
        error = BuildFarmError(f"{failure.filename or 'the system'}: {failure.strerror or failure}")
        emit_error(f"error: {error}")
    if "--json" in arguments[: arguments.index("--") if "--" in arguments else None]:
        emit(True, lambda: error_document(error), list)
    sys.exit(error.exit_code)
