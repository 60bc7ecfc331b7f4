"""The logs of failed imports and traces, which lie in the local cache."""

import os

from msgspec.structs import replace

from build_farm._atomic import write_atomically
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import Problem
from build_farm.workers.local_cache import cache_folder


def with_log(problem: Problem, log: str) -> Problem:
    """Write `log` to a file, and name that in the problem. The same problem always has the same file."""
    if not log:
        return problem
    name = hex_of(fingerprint(os.path.abspath(problem.at.file), problem.cause))[:16]
    path = os.path.join(cache_folder(), "logs", f"{name}.log")
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, log.encode(errors="backslashreplace"))
    except OSError as error:
        return replace(problem, cause=f"{problem.cause}\n  log     cannot write {path}: {error.strerror}")
    return replace(problem, cause=f"{problem.cause}\n  log     {path}", fields=(*problem.fields, ("log", path)))
