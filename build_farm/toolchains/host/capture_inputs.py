"""All that a capture depends on: what Python read, what the compilers read, and the compilers themselves.

An input is `HOW:PATH`, as for `FileWatch`, or `program:PATH` for a compiler's bytes and version, or `which:NAME`.
`path:` stands for the module path, and the variables that say where compilers are.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from build_farm.model.encoding import digest_of, fingerprint, hex_of
from build_farm.toolchains.base import FileWatch
from build_farm.toolchains.common.make_rules import prerequisites
from build_farm.toolchains.common.packages import folder_of
from build_farm.trace.commands import SOURCE_SUFFIXES, Command, unwatched
from build_farm.trace.gpu.vendor_tools import TOOLS

# Programs that read only the files that they are given, if any.
_TRANSPARENT = re.compile(
    rf"{TOOLS}|which|uname|ldconfig|lscpu|nproc|echo|printf|true|:|test|cat|grep|head|tail|cut|tr|wc|mkdir|rm|mv|cp|ln"
    r"|chmod|touch|ar|ranlib|strip"
)
# The flags that say where to write, with the number of words that follow each.
_OUTPUT_FLAGS = dict.fromkeys(("-o", "-MF", "-MT", "-MQ", "--dependency-output"), 1)
_OUTPUT_FLAGS |= dict.fromkeys(("-c", "-MD", "-MMD", "-MP", "--generate-dependencies-with-compile"), 0)
_CHILD_WATCH = """
import os, sys
log = os.open(os.path.join(os.path.dirname(__file__), "reads"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def note(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and isinstance(arguments[0], (str, bytes, os.PathLike)):
        how = b"read:" if event == "open" else b"list:"
        if how == b"read:" or sys._getframe(1).f_code.co_name != "_fill_cache":
            os.write(log, how + os.fsencode(os.path.abspath(arguments[0])) + b"\\0")
    elif event in ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "socket.connect"):
        os.write(log, b"unknown:a Python program that it starts uses another program or a server\\0")
sys.pycache_prefix = os.path.dirname(__file__)
sys.addaudithook(note)
"""


class CaptureInputs:
    """Collects a capture's inputs. Create it before any of the library is imported."""

    def __init__(self, watch: FileWatch, tool_variables: Mapping[str, str]) -> None:
        self._watch = watch
        # Of PATH, only what it leads to counts.
        self._variables = {name: value for name, value in tool_variables.items() if name != "PATH"}
        self._logs = Path(tempfile.mkdtemp())
        # So that a checkout or an environment may move. The longer comes first.
        roots = {os.getcwd(): "{manifest}", sys.prefix: "{python}", os.environ["PATH"].split(":")[0]: "{tools}"}
        self._roots = dict(sorted(roots.items(), key=lambda item: -len(item[0])))
        self.module_path = [os.path.abspath(path) for path in sys.path]
        self._items: dict[str, None] = {"path:": None}
        self._folders: set[str] = set()
        self._started_at = self._logs.stat().st_ctime_ns
        # The sources, headers and modules that generate sources, and the version of each compiler and build tool.
        self.sources: set[str] = set()
        self.tools: dict[str, str] = {}
        # Why there may be inputs beside these.
        self.gaps: set[str] = set()

    def are_current(self, states: Mapping[str, str]) -> bool:
        return all(self._state(self._local(item)) == now for item, now in states.items())

    def watch_children(self) -> None:
        """Have child Pythons log what they read, and clang its headers: its `-M` omits those of the GPU's pass."""
        (self._logs / "sitecustomize.py").write_text(_CHILD_WATCH)
        os.register_at_fork(after_in_parent=lambda: self.gaps.add("it forks"))
        os.environ["PYTHONPATH"] = str(self._logs)
        os.environ |= {"CC_PRINT_HEADERS": "1", "CC_PRINT_HEADERS_FILE": str(self._logs / "headers")}

    def note(self, part: Command, steps: Sequence[Command]) -> None:
        """Note a program's inputs. Call this before it starts, since a library may delete its sources afterwards."""
        if part.is_build:
            self._note_program(part)
            self._items[f"read:{part.build_file}"] = None
        for step in steps:
            if step.is_compiler:
                self._note_compiler(step)
            elif step.program.startswith("python"):
                if str(self._logs) not in step.env.get("PYTHONPATH", "") or {"-I", "-E", "-S"} & {*step.words[1:2]}:
                    self.gaps.add("it starts a Python program in an environment of its own")
            elif not (_TRANSPARENT.fullmatch(step.program) or _is_version_query(step)):
                self.gaps.add(f"it runs `{step.program}`")
            named = (step.path(word.removeprefix("@")) for word in step.words[1:])
            self._items |= {f"read:{path}": None for path in named if os.path.isfile(path)}
            if step.program == "cp" and any(os.path.isdir(step.path(word)) for word in step.words[1:-1]):
                self.gaps.add("it copies a folder with `cp`")

    def states(self, root: Path) -> dict[str, str]:
        """The state of each input outside `root`. It completes `sources` and `gaps`."""
        with suppress(FileNotFoundError):
            names = set(os.fsdecode((self._logs / "headers").read_bytes()).splitlines())
            paths = (os.path.normpath(os.path.join(folder, name)) for name in names for folder in self._folders)
            self.sources.update(filter(os.path.isfile, paths))
        with suppress(FileNotFoundError):
            logged = os.fsdecode((self._logs / "reads").read_bytes()).split("\0")[:-1]
            self._items |= {item: None for item in logged if not item.startswith("unknown:")}
            self.gaps |= {item.removeprefix("unknown:") for item in logged if item.startswith("unknown:")}
        # Scratch files follow from the other inputs, and versions stand for the files of Python and these packages.
        folders = (
            root.parent,
            tempfile.gettempdir(),
            "/proc",
            "/sys",
            os.devnull,
            *map(folder_of, ("torch", "build_farm")),
        )
        ignored = tuple(f"{folder}/" for folder in folders)
        standard = f"{sysconfig.get_path('stdlib')}/"

        def is_kept(path: str) -> bool:
            is_standard = path.startswith(standard) and "-packages" not in path
            return not (is_standard or f"{path}/".startswith(ignored) or path.endswith(".pyc"))

        self.sources = set(filter(is_kept, self.sources))
        items = [*self._items, *self._watch.items(), *(f"read:{path}" for path in self.sources)]
        kept = [item for item in dict.fromkeys(items) if is_kept(item.partition(":")[2])]
        # A source that was edited while it compiled may not be the one that is hashed here.
        if any(not os.path.exists(path) or os.stat(path).st_ctime_ns > self._started_at for path in self.sources):
            self.gaps.add("a source changed during the capture")
        return {self._portable(item): self._state(item) for item in sorted(kept)}

    def _note_compiler(self, step: Command) -> None:
        if not step.sources:
            return
        self._note_program(step)
        self._folders.add(step.folder)
        rules = _output([*_without_outputs(step), "-M", "-w"], step)  # Linker flags are now unused, despite -Werror.
        if rules is None:
            self.gaps.add(f"`{step.program} -M` cannot list the headers of {os.path.basename(step.sources[0])}")
        paths = map(step.path, prerequisites(rules or ""))
        self.sources.update(filter(os.path.isfile, [*paths, *step.sources]))

    def _note_program(self, command: Command) -> None:
        name = command.path(command.words[0]) if "/" in command.words[0] else command.words[0]
        if (path := shutil.which(name, path=command.env.get("PATH"))) and f"program:{path}" not in self._items:
            self._items |= dict.fromkeys([f"program:{path}", f"which:{command.program}"])
            lines = (_output([path, "--version"]) or "").splitlines()
            self.tools[command.program] = next((line for line in lines if re.search(r"\d\.\d", line)), "")

    def _state(self, item: str) -> str:
        how, _, path = item.partition(":")
        if how == "path":
            return _short_hash(
                list(map(self._portable, self.module_path)), {k: self._portable(v) for k, v in self._variables.items()}
            )
        if how == "which":
            return self._portable(shutil.which(path) or "")
        if how == "program":
            with suppress(OSError):
                return _short_hash(digest_of(Path(path).read_bytes()), _output([path, "--version"]))
            return "absent"
        if how == "list" and path in self.module_path:  # Python lists these for metadata, and any file may lie there.
            names = os.listdir(path) if os.path.isdir(path) else []
            return _short_hash(sorted(name for name in names if name.endswith(SOURCE_SUFFIXES)))
        return self._watch.portable_state(item)

    def _portable(self, text: str) -> str:
        for root, name in self._roots.items():
            text = re.sub(rf"(^|:){re.escape(root)}(?=/|$)", rf"\1{name}", text, count=1)
        return text

    def _local(self, item: str) -> str:
        for root, name in self._roots.items():
            item = item.replace(f":{name}", f":{root}", 1)
        return item


def _is_version_query(step: Command) -> bool:
    """Whether it only asks for a version. A commit id counts as one, or each commit would rebuild every module."""
    return step.words[1:] == ("--version",) or (step.program, *step.words[1:2]) in (
        ("git", "rev-parse"),
        ("git", "describe"),
    )


def _without_outputs(step: Command) -> Iterator[str]:
    """The words of a compile, up to any redirection."""
    skip = 0
    for word in step.words:
        if re.match(r"\d?>", word):
            return
        if not skip and word not in _OUTPUT_FLAGS:
            yield word
        skip = skip - 1 if skip else _OUTPUT_FLAGS.get(word, 0)


def _output(words: list[str], like: Command | None = None) -> str | None:
    """What a program prints, or None if it fails."""
    folder, env = (like.folder, like.env) if like else (None, None)
    with suppress(OSError), unwatched():
        done = subprocess.run(words, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        return None if done.returncode else os.fsdecode(done.stdout)
    return None


def _short_hash(*values: object) -> str:
    return hex_of(fingerprint(*values))[:24]
