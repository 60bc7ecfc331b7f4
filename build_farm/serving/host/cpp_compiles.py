"""Records, refuses or permits each C, C++, CUDA or HIP compile that a program starts."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from build_farm.model.errors import CompileRefusedError, listing
from build_farm.model.recording import NEWEST_RECORDING_FORMAT, Line
from build_farm.serving.misses import Miss, decide_miss
from build_farm.serving.session import SESSION
from build_farm.trace import commands
from build_farm.trace.commands import Command, Compile

if TYPE_CHECKING:
    from build_farm.serving.virtual_program import ProgramTracer

# Returns the miss for a compile that is its toolchain's, and None for any other.
Rule = Callable[[Compile], Miss | None]

_RULES: list[Rule] = []
_ANSWERS: list[commands.Handler] = []
_VIRTUAL: "list[ProgramTracer]" = []


def install(tracer: "ProgramTracer | None" = None) -> None:
    """Watch this process. On the virtual GPU, `tracer` takes the compiles and their misses."""
    if tracer:
        _VIRTUAL.append(tracer)
    commands.watch(handle)


def claim(rule: Rule, answer: commands.Handler | None = None) -> None:
    """Watch this process, and ask `rule` about each compile. `answer` comes first, and may serve any command."""
    if rule not in _RULES:
        _RULES.append(rule)
        if answer:
            _ANSWERS.append(answer)
    install()


def handle(command: Command) -> str | None:
    if script := next(filter(None, (answer(command) for answer in _ANSWERS)), None):
        return script
    # A dry run takes time, and make's still runs `$(shell …)`. So skip it unless its result is needed.
    if not (_VIRTUAL or SESSION.policy.record or SESSION.policy.no_cpp_compiles):
        possible = commands.compile_in(command, dry_run=False)
        if not (possible and _claimed(possible)):
            return None
    if not (compile_ := commands.compile_in(command)):
        return None
    miss = _claimed(compile_)
    if not miss and SESSION.policy.no_cpp_compiles:
        miss = Miss(compile_.modules, lambda: line_of(compile_), lambda: _refusal(compile_))
    line = (miss and miss.line()) or line_of(compile_)
    if _VIRTUAL:
        _VIRTUAL[0].add_compile(line, miss)
        return None
    SESSION.record(miss.line() if miss else line)  # A toolchain gives no line for what it records itself.
    if miss:
        decide_miss(miss)
        miss.report_compiled()
    return None


def _claimed(compile_: Compile) -> Miss | None:
    return next(filter(None, (rule(compile_) for rule in _RULES)), None)


def line_of(compile_: Compile) -> Line:
    """A compile's line in a recording. It holds no folder, so that it is the same in every run."""
    sources = listing(sorted(map(os.path.basename, compile_.sources)), 4) if compile_.sources else "a project"
    return Line(
        NEWEST_RECORDING_FORMAT,
        _host_function(compile_) or next(iter(compile_.callers), "(unknown)"),
        "",
        unservable=f"{compile_.compiler} builds {os.path.basename(compile_.output)} from {sources}",
        compiler=compile_.compiler,
    )


def _refusal(compile_: Compile) -> CompileRefusedError:
    line, name = line_of(compile_), os.path.basename(compile_.output)
    entry, suffix = re.sub(r"\W", "_", name.partition(".")[0], flags=re.ASCII).strip("_"), os.path.splitext(name)[1]
    return CompileRefusedError(
        f"{line.kernel} starts a C++ compile that no active release covers: {line.unservable}.\n"
        f"To permit it, run with `--allow {line.kernel.partition(':')[0]}`. To cover it, add this to the manifest's "
        "kernels, with the function's `args`:\n"
        f"  - name: {entry or 'native'}\n"
        f"    call: {_host_function(compile_) or 'MODULE:FUNCTION'}\n"
        f'    capture: {{{_folder_variable(compile_)}: "*{suffix}"}}'
    )


def _host_function(compile_: Compile) -> str:
    """Guess the function to capture: the nearest public one outside the package that compiles, else the outermost."""
    public = [name for name in compile_.callers if re.fullmatch(r"(?!__main__:)[\w.]+:[^\W_]\w*", name)]
    # By its file, since a package may import its own modules under top-level names.
    packages = list(dict.fromkeys(module.partition(".")[0] for module in compile_.modules))
    file = Path(getattr(sys.modules.get(next(iter(compile_.modules), "")), "__file__", None) or "")
    holding = (
        name for name in packages if any(map(file.is_relative_to, getattr(sys.modules.get(name), "__path__", ())))
    )
    machinery = {"torch", *packages[:1], *holding}
    outside = (name for name in public if re.split(r"[.:]", name)[0] not in machinery)
    return next(outside, next((name for name in reversed(public) if not name.startswith("torch.")), ""))


def _folder_variable(compile_: Compile) -> str:
    """Guess the variable that says where the library builds, among those that the calling modules name."""
    names: list[str] = []
    for module in compile_.modules:
        with suppress(OSError, KeyError, AttributeError, TypeError):
            names += re.findall(r"""["']([A-Z]\w+)["']""", Path(str(sys.modules[module].__file__)).read_text("latin-1"))
    holding = (name for name in names if os.environ.get(name) and name not in ("HOME", "TMPDIR", "PWD"))
    holding = (name for name in holding if Path(compile_.output).is_relative_to(os.path.abspath(os.environ[name])))
    likely = (name for name in names if re.fullmatch(r"\w*(JIT|EXTENSION|CACHE|BUILD)\w*_DIR", name))
    return next(holding, next(likely, "VARIABLE"))
