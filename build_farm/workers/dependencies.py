"""The files on which a trace or a binding depends: those it read or looked for, and the folders that it listed."""

import glob
import hashlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import FileFinder
from types import FrameType
from typing import Any

from build_farm._patch import is_importing_torch

_UNSEEN = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "socket.connect", "sqlite3.connect"})
_HASHED_BYTES = 16 * 2**20
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_stat, _readlink = os.stat, os.readlink


class Inputs:
    """Watches this process from now on. An input is `HOW:PATH`: see `state_of`."""

    def __init__(self, scratch: str) -> None:
        self._scratch = f"{scratch}/"
        self._states: dict[str, str] = {}
        self._complete = True
        self._looking = False
        self._searching = ""
        self._modules = self._reported = 0
        self._before = {f"read:{file}" for file in _module_files()}
        sys.addaudithook(self._audit)
        # Python has no audit event for these.
        for name in ("stat", "lstat", "access", "readlink"):
            setattr(os, name, self._watched(getattr(os, name)))
        FileFinder.find_spec = self._watched_finder(FileFinder.find_spec)  # type: ignore[method-assign]

    def seen(self) -> dict[str, str] | None:
        """Each input's state when it was first used. None if the process asked another program or a server."""
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            for file in _module_files():
                self._note("read", file)
        return self._states if self._complete else None

    def newly_seen(self) -> dict[str, str] | None:
        """Those of `seen` that no earlier call has returned."""
        states, start = self.seen(), self._reported
        self._reported = len(self._states)
        return states and dict(itertools.islice(states.items(), start, None) if start < len(states) else ())

    @contextmanager
    def running_compiler(self) -> Iterator[None]:
        """The programs that a back end starts are part of its installation, and no unseen input."""
        complete = self._complete
        yield
        self._complete = complete

    def used(self) -> list[str]:
        """Each input, less the modules that were imported before the watch began."""
        self.seen()
        items = (f"list:{os.path.dirname(item[5:])}" if item.startswith("find:") else item for item in self._states)
        items = (item.replace("scan:", "list:", 1) if item.startswith("scan:") else item for item in items)
        return [item for item in dict.fromkeys(items) if item not in self._before]

    def items(self) -> list[str]:
        """Like `used`, but a search for a module stays one, and timestamps do not count."""
        self.seen()
        items = (re.sub("^times:", "stat:", re.sub("^scan:", "list:", item)) for item in self._states)
        return [item for item in items if item not in self._before]

    def portable_state(self, item: str) -> str:
        self._looking = True
        try:
            return state_of(item, by_content=True)
        finally:
            self._looking = False

    def mark_incomplete(self) -> None:
        self._complete = False

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" or (event == "ctypes.dlopen" and "/" in str(arguments[0])):
            self._note("read", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            if arguments[0] != self._searching:
                self._note("scan" if event == "os.scandir" and _may_read_times() else "list", arguments[0] or ".")
        elif event in ("subprocess.Popen", "os.posix_spawn") and _asks_for_version(arguments[1]):
            self._note("read", arguments[1][0])
        elif event in _UNSEEN and not is_importing_torch():  # torch asks `ldconfig` and `uname` at import.
            self._complete = False

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(path: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._looking:
                self._note("times" if _may_read_times() else "stat", path)
            return function(path, *args, **kwargs)

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if function in supported:
                supported.add(watched)
        return watched

    def _watched_finder(self, find: Callable[..., Any]) -> Callable[..., Any]:
        """An import lists a folder, but depends only on one name in it. A build's own output may lie there too."""

        def find_spec(finder: FileFinder, name: str, target: Any = None) -> Any:
            if not is_installed(f"{finder.path}/"):
                self._note("find", f"{finder.path}/{name.rpartition('.')[2]}")
                self._searching = finder.path
            try:
                return find(finder, name, target)
            finally:
                self._searching = ""

        return find_spec

    def _note(self, how: str, path: Any) -> None:
        if self._looking or not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.path.join(os.getcwd(), os.fsdecode(path))
        item = f"{how}:{name}"
        if item not in self._states and not f"{name}/".startswith(self._scratch) and "__pycache__" not in name:
            self._looking = True
            try:
                if not _is_procfs_or_sysfs(name):
                    self._states[item] = state_of(item)
            finally:
                self._looking = False


def _is_procfs_or_sysfs(path: str) -> bool:
    """Such a file describes the process or the machine. A checkout may lie in /dev/shm, or be reached through /proc."""
    real = f"{os.path.realpath(path)}/" if f"{path}/".startswith(_SYSTEM_FOLDERS) else ""
    return real.startswith(_SYSTEM_FOLDERS) and not real.startswith("/dev/shm/")


def _may_read_times() -> bool:
    """Whether the caller of a watched function may use timestamps. `exists`, `glob` and the like do not."""
    frame: FrameType | None = sys._getframe(2)
    function = "stat"
    while frame and _is_standard(frame.f_code.co_filename):
        function, frame = frame.f_code.co_name, frame.f_back
    return function in ("stat", "lstat", "getmtime", "getctime")


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file)


def _module_files() -> list[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def _asks_for_version(command: Any) -> bool:
    """Triton asks its ptxas. The answer depends on that file alone."""
    return isinstance(command, list | tuple) and list(command[1:]) == ["--version"] and os.path.isabs(command[0])


def is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(_STANDARD_LIBRARY)


def state_of(item: str, *, by_content: bool = False) -> str:
    """Summarize what a process learns from one use of a path.

    `read` opens it. `stat` asks for its kind or size, and `times` for its timestamps too. `list` reads a folder's
    names, and `scan` their timestamps too. `find` looks for a module in a folder. `glob` has a pattern for
    its path, and `variable` the name of an environment variable.
    """
    how, _, path = item.partition(":")
    try:
        if how in ("glob", "variable"):
            answer = sorted(glob.glob(path, recursive=True)) if how == "glob" else os.environ.get(path)
            return hashlib.sha256(ascii(answer).encode()).hexdigest()[:24]
        if how == "find":
            folder, module = os.path.split(os.fsencode(path))
            names = sorted(name for name in os.listdir(folder) if name.partition(b".")[0] == module)
            return repr((names, os.path.isfile(f"{path}/__init__.py")))
        if how in ("list", "scan"):
            names = sorted(set(os.listdir(os.fsencode(path))) - {b"__pycache__"})
            times = [state_of(f"times:{path}/{os.fsdecode(name)}").encode() for name in names if how == "scan"]
            return hashlib.sha256(b"/".join(names + times)).hexdigest()[:24]
        if how == "times":
            status = _stat(path)
            return f"{state_of(f'stat:{path}')} {status.st_mode} {status.st_mtime_ns} {status.st_ctime_ns}"
        if how == "stat":
            with suppress(OSError):  # What was asked may be where a link leads.
                return f"{_readlink(path)!r} {os.path.exists(path) and _stat(path).st_size}"
        status = _stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "present"
        if how == "stat":
            return str(status.st_size)
        if not by_content and (status.st_size > _HASHED_BYTES or is_installed(path)):
            # The change time cannot be set back, and an installed file is not edited twice within a tick.
            return f"{status.st_size} {status.st_ctime_ns} {status.st_ino}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except (OSError, ValueError):
        return "absent"
