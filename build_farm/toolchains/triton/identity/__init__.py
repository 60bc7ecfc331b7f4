"""A kernel's identity: a digest of its source and of all that it reaches, free of paths, lines and comments.

Serving finds a kernel's variants by it. Triton's own key will not do: it holds line numbers, and misses a constant
that is read through a module. A release names the version of the identity that it was built with.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from build_farm.model.encoding import fingerprint
from build_farm.model.release import IDENTITY
from build_farm.toolchains.triton.identity.version_1 import WalkV1
from build_farm.toolchains.triton.identity.version_2 import Walk
from build_farm.toolchains.triton.identity.watch import Watch

VERSION = ContextVar("identity version", default=IDENTITY)


class Identity:
    def __init__(self, value: object) -> None:
        walk: WalkV1 | Walk
        if VERSION.get() == 1:
            walk, watch = WalkV1(), Watch()
            encoded, gaps = walk.encode(value), set[str]()
            for namespace, name, _ in walk.variables.values():
                watch.variable(namespace, name)
        else:
            walk = Walk()
            encoded, gaps, watch = walk.describe(value), walk.gaps, walk.watch
        self.digest = fingerprint(encoded)
        # A `noinline` helper's symbol has its module's name in it, so that name decides bytes, though not meaning.
        self.symbols = tuple(walk.symbols)
        # What the digest could not capture. With a gap, only the IR tells whether the kernel is the same.
        self.gaps = tuple(sorted(gaps))
        self.watch = watch
        self.may_change = bool(watch)
        # False once something that the kernel reaches has changed. It is cheap enough for every launch.
        self.holds = watch.holds
        # Call this after the front end has run the kernel, which may have filled a memo.
        self.accept_changes = watch.accept_changes
        self.accept_changes()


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
