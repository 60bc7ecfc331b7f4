"""The programs that this process starts, and the C, C++, CUDA and HIP compiles among them.

The functions that start programs are wrapped. An audit hook would see the same, but would slow every call of `id`.
This module may load at Python's start, so it imports only the standard library.
"""

import functools
import inspect
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import Any, NamedTuple

SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu", ".hip")
_COMPILER = re.compile(
    r"([\w.]+-)*(cc|c\+\+|gcc|g\+\+|(amd)?clang(\+\+)?|nvcc|nvc(\+\+)?|hipcc|icp?[xc])(-[\d.]+)?(-posix)?"
)
# With one of these, a compiler makes no code.
_PROBES = frozenset({"--version", "--help", "-E", "-M", "-MM", "-fsyntax-only", "-###", "--dryrun", "-dryrun"})
# The flags with which each build tool lists the commands that it would run, and those with which it builds nothing.
_DRY_RUNS = {"ninja": ("-n", "-v"), "make": ("-n",), "gmake": ("-n",)}
_NO_BUILD = frozenset({"--version", "--help", "-h", "-t", "-n", "--dry-run"})
_WRAPPERS = frozenset({"env", "exec", "command", "nice", "nohup", "time", "timeout", "ccache", "sccache", "distcc"})
_SHELLS = frozenset({"sh", "bash", "dash"})
_UNWATCHED = ContextVar("unwatched", default=False)


class Command(NamedTuple):
    words: tuple[str, ...]
    folder: str
    env: Mapping[str, str]

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0])

    @property
    def is_compiler(self) -> bool:
        return bool(_COMPILER.fullmatch(self.program)) or self.words[0] in map(self.env.get, ("CC", "CXX"))

    @property
    def is_build(self) -> bool:
        """Whether it runs a build tool on a project."""
        is_tool = self.program in _DRY_RUNS or (self.program == "cmake" and "--build" in self.words)
        return is_tool and _NO_BUILD.isdisjoint(self.words)

    @property
    def output(self) -> str:
        """The path that follows `-o`, if any."""
        return self.path(named[-1]) if (named := self._values("-o")) else ""

    @property
    def project(self) -> str:
        """The folder in which a build tool works."""
        return self.path(os.path.join("", *self._values("-C"), *self._values("--build")))

    @property
    def build_file(self) -> str:
        """The file that holds all of a build tool's commands, if one does."""
        names = self._values("-f") or ["build.ninja" if self.program == "ninja" else "Makefile"]
        return os.path.join(self.project, names[-1]) if self.program in _DRY_RUNS else ""

    @property
    def operands(self) -> tuple[str, ...]:
        """The goals that a build tool is given, and its `NAME=value` settings."""
        pairs = zip(self.words, self.words[1:], strict=False) if self.is_build else ()
        return tuple(word for flag, word in pairs if flag not in ("-C", "-f") and not re.match(r"-|[\d.]+$", word))

    @property
    def sources(self) -> tuple[str, ...]:
        """The files that it compiles, with `-` for its standard input. A probe of the compiler has none."""
        if not self.is_compiler or not _PROBES.isdisjoint(self.words) or self.output == os.devnull:
            return ()
        words = (word for word in self.words[1:] if word.endswith(SOURCE_SUFFIXES) and not word.startswith("-"))
        return (*map(self.path, words), *(["-"] if "-" in self.words else []))

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, name))

    def parts(self) -> Iterator["Command"]:
        """Yield what it runs, without shells, and without wrappers such as `env` and `ccache`."""
        words = self.words
        while words and (re.match(r"\w+=|-|[\d.]+[smh]?$", words[0]) or os.path.basename(words[0]) in _WRAPPERS):
            words = words[1:]
        env = _assigning(self.words[: len(self.words) - len(words)], self.env)
        if len(words) > 2 and os.path.basename(words[0]) in _SHELLS and re.fullmatch(r"-[a-z]*c", words[1]):
            yield from _script_parts(words[2], self.folder, env)
        elif words:
            yield Command(words, self.folder, env)

    def steps(self) -> list["Command"]:
        """List what one of `parts` would run. A build tool is asked with a dry run; if that fails, it is one step."""
        if not self.is_build or self.program not in _DRY_RUNS:
            return [self]
        env = {**self.env, "NINJA_STATUS": ""}
        try:
            with unwatched():
                command = [*self.words, *_DRY_RUNS[self.program]]
                done = subprocess.run(command, cwd=self.folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError:
            return [self]
        lines = (line for line in os.fsdecode(done.stdout).splitlines() if not re.match(r"\w+(\[\d+\])?: ", line))
        return [part for line in lines for part in _script_parts(line, self.project, env)]

    def _values(self, flag: str) -> list[str]:
        return [value for word, value in zip(self.words, self.words[1:], strict=False) if word == flag]


class Compile(NamedTuple):
    """What one started program would compile."""

    compiler: str
    sources: tuple[str, ...]
    # The last file that it makes, else the folder in which it works.
    output: str
    # `MODULE:FUNCTION` for each Python frame that led to it, the innermost first.
    callers: tuple[str, ...]
    # The `parts` of its command.
    parts: tuple[Command, ...]

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(caller.partition(":")[0] for caller in self.callers))


def compile_in(command: Command, *, dry_run: bool = True) -> Compile | None:
    """Without `dry_run`, no program is started, and any run of a build tool counts as a compile."""
    parts = tuple(command.parts())
    listed = (step for part in parts for step in (part.steps() if dry_run else [part]))
    steps = [step for step in listed if step.is_compiler or step.is_build]
    if compiling := [step for step in steps if step.sources]:
        sources = tuple(source for step in compiling for source in step.sources)
        return Compile(compiling[0].program, sources, steps[-1].output or steps[-1].folder, python_callers(), parts)
    opaque = next((step for step in steps if step.is_build), None)
    return opaque and Compile(opaque.program, (), opaque.project, python_callers(), parts)


def _assigning(words: Sequence[str], env: Mapping[str, str]) -> Mapping[str, str]:
    """Return `env` with each `NAME=value` among these words."""
    assigned = dict(word.partition("=")[::2] for word in words if re.match(r"\w+=", word))
    return {**env, **assigned} if assigned else env


def _script_parts(script: str, folder: str, env: Mapping[str, str]) -> Iterator[Command]:
    expanded = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda match: env.get(match[1] or match[2], match[0]), script)
    lexer = shlex.shlex(expanded.replace("\\\n", " "), posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = [*lexer, ";"]
    except ValueError:  # An open quote, as in a here-document.
        tokens = [*expanded.split(), ";"]
    words: list[str] = []
    for token in tokens:
        if not token or token.strip("();|&\n"):
            words.append(token)
            continue
        if len(words) == 2 and words[0] == "cd":
            folder = os.path.normpath(os.path.join(folder, words[1]))
        elif words[:1] == ["export"]:
            env = _assigning(words, env)
        else:
            yield from Command(tuple(words), folder, env).parts()
        words = []


def python_callers() -> tuple[str, ...]:
    names = []
    frame: FrameType | None = sys._getframe()
    while frame:
        # A decorator may compile in place of the function that it wraps, which then has no frame.
        closure = (frame.f_locals.get(name) for name in frame.f_code.co_freevars)
        names += [(str(item.__module__), item.__qualname__) for item in closure if type(item) is FunctionType]
        names.append((str(frame.f_globals.get("__name__")), frame.f_code.co_qualname))
        frame = frame.f_back
    ignored = {"build_farm", *sys.stdlib_module_names}
    return tuple(f"{module}:{name}" for module, name in names if module.partition(".")[0] not in ignored)


# Is called before a program starts. It may raise, or return a shell script to run in the program's place.
Handler = Callable[[Command], str | None]
_HANDLERS: list[Handler] = []


def watch(handler: Handler) -> None:
    """Call `handler` for each program that this process starts from now on, in place of any earlier handler."""
    if not _HANDLERS:
        _wrap_starters()
    _HANDLERS[:] = [handler]


@contextmanager
def unwatched() -> Iterator[None]:
    """The programs that this thread starts inside are not reported."""
    token = _UNWATCHED.set(True)
    try:
        yield
    finally:
        _UNWATCHED.reset(token)


def _ask(words: Sequence[Any], folder: Any, env: Mapping[Any, Any] | None) -> str | None:
    if _UNWATCHED.get() or not words:
        return None
    try:
        variables = {os.fsdecode(k): os.fsdecode(v) for k, v in (os.environ if env is None else env).items()}
        command = Command(tuple(map(os.fsdecode, words)), os.path.abspath(os.fsdecode(folder or ".")), variables)
    except (TypeError, OSError):  # Invalid arguments are for the wrapped function to report.
        return None
    with unwatched():
        return _HANDLERS[0](command)


def _wrap_starters() -> None:
    popen, system = subprocess.Popen.__init__, os.system
    names = list(inspect.signature(popen).parameters)[1:]

    @functools.wraps(popen)
    def watched_popen(self: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(names, args, strict=False)) | kwargs
        given = options.get("args", ())
        words = [given] if isinstance(given, str | bytes | os.PathLike) else list(given)
        shell = ["sh", "-c"] if options.get("shell") else []
        script = _ask([*shell, *words], options.get("cwd"), options.get("env"))
        if script is not None:
            options |= {"args": script, "shell": True, "executable": None}
        elif isinstance(given, Iterator):
            options["args"] = words
        with unwatched():  # It may call `posix_spawn`.
            popen(self, **options)

    @functools.wraps(system)
    def watched_system(command: Any) -> int:
        script = _ask(["sh", "-c", command], None, None)
        return system(command if script is None else script)

    def watched_spawn(spawn: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(spawn)
        def watched(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
            script = _ask([path, *argv[1:]], None, env)
            return spawn(*((path, argv) if script is None else ("/bin/sh", ["sh", "-c", script])), env, **options)

        return watched

    subprocess.Popen.__init__ = watched_popen  # type: ignore[method-assign]
    os.system = watched_system
    os.posix_spawn, os.posix_spawnp = watched_spawn(os.posix_spawn), watched_spawn(os.posix_spawnp)
    for function in (os.system, os.posix_spawn, os.posix_spawnp):
        function.__module__ = "os"  # pickle looks for it there, as in `pool.map(os.system, commands)`.
