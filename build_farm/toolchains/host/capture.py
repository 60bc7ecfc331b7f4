"""Runs a library's own JIT, by calling its host function on the virtual GPU, and keeps the files that it makes."""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from build_farm.model.abi import HostFiles
from build_farm.model.capture import CAPTURED, Capture, Recipe
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import NotImportableError, listing
from build_farm.model.manifest import CaptureEntry
from build_farm.model.shapes import size
from build_farm.model.variants import Built, Failed
from build_farm.toolchains.base import SOURCE_CHANGED, FileWatch, Ir, Job
from build_farm.toolchains.common.imports import import_module, import_object
from build_farm.toolchains.host.capture_inputs import CaptureInputs
from build_farm.toolchains.host.files import as_output, listed
from build_farm.trace import commands, recipes
from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu.native_files import stand_in_under
from build_farm.trace.tracer import Tracer

_COMPILER_ERROR = re.compile(
    r"\S+(?::\d+(?::\d+)?|\(\d+\)): (?:fatal |catastrophic )?error\b.*|\bl?ld(?:\.\w+)?: (?:error|cannot find).*"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_MAX_ERRORS, _LOG_BYTES = 8, 2**22


def capture(job: Job, entry: CaptureEntry, tracer: Tracer, watch: FileWatch) -> Ir | Failed:
    """Run a capture as the front end, since its inputs are known only afterwards. It needs its own process."""
    watch.mark_incomplete()
    tools, _, rest = os.environ["PATH"].partition(os.pathsep)  # The virtual GPU's tools stay first.
    os.environ |= entry.tool_variables
    os.environ["PATH"] = os.pathsep.join(filter(None, [tools, entry.tool_variables.get("PATH"), rest]))
    inputs = CaptureInputs(watch, entry.tool_variables)
    if isinstance(job.previous, Built) and job.previous.inputs and inputs.are_current(job.previous.inputs):
        return Ir(job.previous.ir_digest, lambda: SOURCE_CHANGED)
    with _build_folder(fingerprint(job.source, tracer.target.name)) as root, _stderr_to_stdout():
        run = _Run(entry, tracer, inputs, root)
        if failure := run.call():
            return failure
        contents: dict[str, bytes] = {}
        for variable, patterns in entry.capture.items():
            if not (paths := _matching(root / variable, patterns)):
                return _nothing_matches(root / variable, patterns)
            contents |= {str(path.relative_to(root)): path.read_bytes() for path in paths}
        states = inputs.states(root)
    kept = (
        recipe for recipe in run.recipes.values() if any(Path(path).is_relative_to(recipe.place) for path in contents)
    )
    facts = Capture(
        tuple(entry.capture),
        tuple(sorted(kept, key=lambda recipe: recipe.product)),
        inputs.tools,
        dict(_library_sources(inputs)),
        interruptions=tuple(sorted(run.interruptions)),
        left_out=tuple(sorted(path.name for path in run.elsewhere if _is_left_out(path, contents))),
        gaps=tuple(sorted(inputs.gaps)),
    )
    launch = HostFiles(folder=CAPTURED, files=listed(contents), requires=recipes.abi_versions(), capture=facts)
    if inputs.gaps:  # Only equal files then show that nothing has changed.
        return Ir(fingerprint(launch), lambda: as_output(launch, contents))
    return Ir(fingerprint(states), lambda: as_output(launch, contents, states))


class _Run:
    def __init__(self, entry: CaptureEntry, tracer: Tracer, inputs: CaptureInputs, root: Path) -> None:
        self.recipes: dict[tuple[str, ...], Recipe] = {}
        # What compiles have made outside the variables' folders.
        self.elsewhere: set[Path] = set()
        self.interruptions: set[str] = set()
        self._entry, self._tracer, self._inputs, self._root = entry, tracer, inputs, root
        # Whether native code has been loaded or called since this call, or its last compile, began.
        self._is_after_native_code = False

    def call(self) -> Failed | None:
        from build_farm.trace.host_calls import call_over

        entry, tracer = self._entry, self._tracer
        for variable in entry.capture:
            (self._root / variable).mkdir()
            os.environ[variable] = str(self._root / variable)
        self._inputs.watch_children()
        _hide_folders({sys.prefix: "/python", os.getcwd(): ".", str(self._root): "/captured"})
        commands.watch(self._note_command)
        stand_in_under(self._root, self._note_native_code)
        BRANCHES.reset()
        tracer.gpu.is_initialized = True
        try:
            for module in entry.modules:
                import_module(module)
            tracer.function = import_object(entry.kernel)
            numbers = range(sum(map(size, entry.call.shapes)))
            for *_, errors in call_over(self._call_once, entry.call, tracer.target, numbers, tracer, import_object):
                tracer.groups.clear()
                for error in errors:
                    _print_error(error.__cause__ or error)
                    return _failure(": ".join(filter(None, [str(error), error.example])), error.remedy)
        except NotImportableError as error:
            return _failure(str(error), error.remedy)
        return None

    def _call_once(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the host function. Native code is not run, so an error after a native call does not fail the build."""
        function: Any = self._tracer.function
        self._tracer.launches += 1
        self._is_after_native_code = False
        try:
            return function(*args, **kwargs)
        except Exception as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            raised = f"raises {type(error).__name__} in {frame.f_code.co_qualname}"
            cause = BRANCHES.refusal.limit.cause if BRANCHES.refusal else raised
            if not (self._is_after_native_code or cause in self.interruptions):
                raise
            self.interruptions.add(cause)
            BRANCHES.refusal = None
            return None

    def _is_generated(self, source: str) -> bool:
        return source == "-" or any(Path(source).is_relative_to(up) for up in (self._root, tempfile.gettempdir()))

    def _note_native_code(self) -> None:
        self._is_after_native_code = True

    def _note_command(self, command: commands.Command) -> str | None:
        is_compile = False
        for part in command.parts():
            steps = part.steps()
            self._inputs.note(part, steps)
            if any(step.sources for step in steps) and not Path(steps[-1].output).is_relative_to(self._root):
                self.elsewhere.add(Path(steps[-1].output))
            # Serving cannot see a generated source, unless it reaches the recipe, as a run of ninja does.
            if part.program != "ninja" and any(self._is_generated(path) for step in steps for path in step.sources):
                modules = (sys.modules.get(caller.partition(":")[0]) for caller in commands.python_callers())
                self._inputs.sources.update(filter(None, (getattr(module, "__file__", None) for module in modules)))
            if part.is_build or part.sources:
                self._is_after_native_code, is_compile = False, True
            if recipe := recipes.recipe_of(part, self._root):
                self.recipes[recipe.product] = recipe
        if not (is_compile and "nvcc" in self._inputs.tools):
            return None
        # nvcc writes the names of its temporary files into its output, and these hold its process id.
        return f'NVCC_APPEND_FLAGS="$NVCC_APPEND_FLAGS --objdir-as-tempdir" exec {shlex.join(command.words)}'


def _hide_folders(names: dict[str, str]) -> None:
    """Have GCC and clang write these names for folders into `__FILE__` and debug information, whatever starts them."""
    # Both take the last one that matches.
    flags = [f"-ffile-prefix-map={folder}={names[folder]}" for folder in sorted(names, key=len) if folder != "/"]
    # clang splits this variable at spaces. `#` keeps it from printing the edits.
    edits = (f"+{flag}" for flag in flags if " " not in flag)
    os.environ["CCC_OVERRIDE_OPTIONS"] = " ".join(["#", os.environ.get("CCC_OVERRIDE_OPTIONS", ""), *edits])
    # GCC has no such variable, but looks for its front ends under COMPILER_PATH.
    folder = tempfile.mkdtemp()
    os.environ["COMPILER_PATH"] = os.pathsep.join(filter(None, [os.environ.get("COMPILER_PATH"), folder]))
    for name in ("cc1", "cc1plus"):
        real = f'"$(unset COMPILER_PATH; "$COLLECT_GCC" -print-prog-name={name})"'
        Path(folder, name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {real} {shlex.join(flags)} "$@"\n'))
        Path(folder, name).chmod(0o700)


@contextmanager
def _stderr_to_stdout() -> Iterator[None]:
    """Redirect stderr. A library probes flags that the compiler rejects, so a printed error is not a failure."""
    saved = os.dup(2)
    os.dup2(1, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)


@contextmanager
def _build_folder(key: str) -> Iterator[Path]:
    """Yield an empty folder, at the same path in every build if possible, since compilers embed that path."""
    folder = Path(tempfile.gettempdir()).parent / f"build-farm-capture-{hex_of(key)[:16]}"
    lock = None
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(descriptor)
        if status.st_uid == os.getuid() and os.path.samestat(status, folder.lstat()):
            lock = descriptor
    root = (Path(tempfile.mkdtemp()) if lock is None else folder) / "files"
    shutil.rmtree(root, ignore_errors=True)  # A build that was killed may have left it.
    root.mkdir()
    try:
        yield root
    finally:
        shutil.rmtree(root.parent, ignore_errors=True)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """List the matching files. A pattern matches at any depth, unless it starts with `/`."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(map(PurePosixPath("/", path.relative_to(folder)).match, patterns))]


def _is_left_out(path: Path, contents: dict[str, bytes]) -> bool:
    """Whether an output outside the captured folders is lost. A library may link or copy it into one."""
    return path.suffix != ".o" and path.is_file() and path.read_bytes() not in contents.values()


def _nothing_matches(folder: Path, patterns: tuple[str, ...]) -> Failed:
    made = sorted(str(path.relative_to(folder)) for path in _matching(folder, ("*",)))
    cause = f"no file under ${folder.name} matches {listing(patterns)}"
    if made:
        return _failure(f"{cause}; it holds {listing(made, 8)}", "fix the pattern")
    return _failure(f"{cause}: the call left it empty", "check the variable's name, and that these `args` compile")


def _print_error(error: BaseException) -> None:
    """Add an error to the log, with what its program printed, which a library may keep to itself."""
    traceback.print_exception(error)
    if isinstance(error, subprocess.CalledProcessError):
        print(*(os.fsdecode(text) for text in (error.stdout, error.stderr) if text), sep="\n")


def _failure(message: str, remedy: str) -> Failed:
    """Return the failure. If a compiler has reported errors, they are its cause."""
    log = os.pread(1, _LOG_BYTES, max(os.fstat(1).st_size - _LOG_BYTES, 0)).decode(errors="replace")
    errors = list(dict.fromkeys(_COMPILER_ERROR.findall(_COLOUR.sub("", log))))[:_MAX_ERRORS]
    if errors:
        if re.search(r"find (library )?-l", errors[0]):
            remedy = "install that library (torch's are in its GPU build), or set CUDA_HOME or ROCM_PATH"
        else:
            remedy = "fix the source, or the flags in `env`"
        return Failed("compile", "\n".join([*errors, textwrap.shorten(message, 120)]), errors[0], remedy)
    return Failed("source", message, message, remedy, cacheable=False)


def _library_sources(inputs: CaptureInputs) -> Iterator[tuple[str, str]]:
    folders = sorted(inputs.module_path, key=len, reverse=True)
    for path in map(Path, sorted(inputs.sources)):
        if (folder := next(filter(path.is_relative_to, folders), None)) and path.is_file():
            yield str(path.relative_to(folder)), recipes.source_digest(path.read_bytes())
