"""The manifest reader's access to files, folders and environment variables.

A build skips an entry while these give the same answers, so the rest of this package must go through them.
"""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import BufferedReader
from pathlib import Path

_observer: ContextVar[Callable[[str], object] | None] = ContextVar("observer", default=None)


@contextmanager
def observed(observer: Callable[[str], object]) -> Iterator[None]:
    """Call `observer` before each access, with an input as `workers.dependencies.state_of` takes it."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def open_file(path: Path) -> BufferedReader:
    _note(f"read:{path.absolute()}")
    return path.open("rb")


def is_file(path: Path) -> bool:
    _note(f"stat:{path.absolute()}")
    return os.path.isfile(path)


def is_folder(path: Path) -> bool:
    _note(f"stat:{path.absolute()}")
    return os.path.isdir(path)


def matches(pattern: str, folder: Path) -> list[str]:
    _note(f"glob:{os.path.join(glob.escape(str(folder.absolute())), pattern)}")
    return glob.glob(pattern, root_dir=folder, recursive=True)


def variable(name: str) -> str:
    _note(f"variable:{name}")
    return os.environ.get(name, "")


def _note(item: str) -> None:
    if observer := _observer.get():
        observer(item)
