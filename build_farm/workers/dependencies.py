"""The files on which a trace or a binding depends: those it read or looked for, and the folders that it listed."""

import hashlib
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import FileFinder
from typing import Any

_UNSEEN = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "socket.connect", "sqlite3.connect"})
_HASHED_BYTES = 16 * 2**20
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_stat, _readlink = os.stat, os.readlink


class Inputs:
    """Watches this process from now on. An input is `read:PATH`, `list:PATH`, `stat:PATH` or `find:FOLDER/MODULE`."""

    def __init__(self, scratch: str) -> None:
        self._scratch = f"{scratch}/"
        self._states: dict[str, str] = {}
        self._complete = True
        self._looking = False
        self._searching = ""
        self._before = {f"read:{file}" for file in _module_files()}
        sys.addaudithook(self._audit)
        # Python has no audit event for these.
        for name in ("stat", "lstat", "access", "readlink"):
            setattr(os, name, self._watched(getattr(os, name)))
        FileFinder.find_spec = self._watched_finder(FileFinder.find_spec)  # type: ignore[method-assign]

    def seen(self) -> dict[str, str] | None:
        """Each input's state when it was first used. None if the process asked another program or a server."""
        for file in _module_files():
            self._note("read", file)
        return self._states if self._complete else None

    def used(self) -> list[str]:
        """Each input, less the modules that were imported before the watch began."""
        self.seen()
        items = (f"list:{os.path.dirname(item[5:])}" if item.startswith("find:") else item for item in self._states)
        return [item for item in dict.fromkeys(items) if item not in self._before]

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" or (event == "ctypes.dlopen" and "/" in str(arguments[0])):
            self._note("read", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            if arguments[0] != self._searching:
                self._note("list", arguments[0] or ".")
        elif event in ("subprocess.Popen", "os.posix_spawn") and _asks_for_version(arguments[1]):
            self._note("read", arguments[1][0])
        elif event in _UNSEEN and not _in_library_import():
            self._complete = False

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(path: Any, *args: Any, **kwargs: Any) -> Any:
            self._note("stat", path)
            return function(path, *args, **kwargs)

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if function in supported:
                supported.add(watched)
        return watched

    def _watched_finder(self, find: Callable[..., Any]) -> Callable[..., Any]:
        """An import lists a folder, but depends only on one name in it. A build's own output may lie there too."""

        def find_spec(finder: FileFinder, name: str, target: Any = None) -> Any:
            if not _is_installed(f"{finder.path}/"):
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


def _module_files() -> list[str]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def _asks_for_version(command: Any) -> bool:
    """Triton asks its ptxas. The answer depends on that file alone."""
    return isinstance(command, list | tuple) and list(command[1:]) == ["--version"] and os.path.isabs(command[0])


def _in_library_import() -> bool:
    """torch asks `ldconfig` and `uname` about the machine while it is imported."""
    return bool(getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False))


def _is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(_STANDARD_LIBRARY)


def state_of(item: str) -> str:
    how, _, path = item.partition(":")
    try:
        if how == "find":
            folder, module = os.path.split(os.fsencode(path))
            return repr(sorted(name for name in os.listdir(folder) if name.partition(b".")[0] == module))
        if how == "list":
            names = sorted(set(os.listdir(os.fsencode(path))) - {b"__pycache__"})
            return hashlib.sha256(b"/".join(names)).hexdigest()[:24]
        if how == "stat":
            with suppress(OSError):  # What was asked may be where a link leads.
                return f"{_readlink(path)!r} {os.path.exists(path) and _stat(path).st_size}"
        status = _stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "present"
        if how == "stat":
            return str(status.st_size)
        if status.st_size > _HASHED_BYTES or _is_installed(path):
            # The change time cannot be set back, and an installed file is not edited twice within a tick.
            return f"{status.st_size} {status.st_ctime_ns} {status.st_ino}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except (OSError, ValueError):
        return "absent"
