"""A kernel's identity: a digest of its source and of all that it reaches, free of paths, lines and comments.

Serving finds a kernel's variants by it. Triton's own key will not do: it holds line numbers, and misses a constant
that is read through a module. A release names the version of the identity that it was built with.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from build_farm.model.encoding import fingerprint
from build_farm.model.release import IDENTITY
from build_farm.toolchains.triton.identity.version_1 import WalkV1
from build_farm.toolchains.triton.identity.version_2 import Walk

VERSION = ContextVar("identity version", default=IDENTITY)


class Identity:
    def __init__(self, value: object) -> None:
        walk = WalkV1() if VERSION.get() == 1 else Walk()
        encoded = walk.encode(value)
        self.digest = fingerprint([encoded, walk.function_attributes()] if isinstance(walk, Walk) else encoded)
        # A `noinline` helper's symbol has its module's name in it, so that name decides bytes, though not meaning.
        self.symbols = tuple(walk.symbols)
        # What the digest could not capture. With a gap, only the IR tells whether the kernel is the same.
        self.gaps = tuple(sorted(walk.gaps)) if isinstance(walk, Walk) else ()
        self._variables = tuple(zip(*walk.variables.values(), strict=True)) or ((), (), ())
        self._containers: list[Callable[[], Iterable[Any]]] = walk.containers if isinstance(walk, Walk) else []
        self.may_change = bool(walk.variables or self._containers)
        self.accept_changes()

    def holds(self) -> bool:
        """False once a variable or container that the kernel reaches has changed. Cheap enough for every launch."""
        namespaces, names, values = self._variables
        if not all(map(operator.is_, map(dict.get, namespaces, names), values)):
            return False
        if not self._containers:
            return True
        contents = self._read_containers()
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def accept_changes(self) -> None:
        """Call this after the front end has run the kernel, which may have filled a memo."""
        self._contents = self._read_containers()

    def _read_containers(self) -> list[Any]:
        return [item for read in self._containers for item in (*read(), read)]


def identify(value: object) -> Identity:
    return Identity(value)


@contextmanager
def version(number: int) -> Iterator[None]:
    """Compute identities, also those inside constants, as a release with this version of them did."""
    token = VERSION.set(number)
    try:
        yield
    finally:
        VERSION.reset(token)
