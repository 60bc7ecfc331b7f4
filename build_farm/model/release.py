"""A stored release: a small root, and a shard for each target and kernel. See docs/internals/stored-format.md."""

from msgspec import Struct

from build_farm.model.abi import HostCodeKind
from build_farm.model.calls import Call
from build_farm.model.encoding import is_digest
from build_farm.model.errors import UsageError
from build_farm.model.ops import Op
from build_farm.model.targets import Target
from build_farm.model.variants import (
    Built,
    DropRule,
    FailureKind,
    Kernel,
    Origin,
    Specialization,
    Toolchain,
    Tuner,
    Winner,
)

# Of roots, shards and cache segments.
RELEASE_FORMAT = 2
# Of the files around them: refs, packs, layouts, notes, signatures and claims.
FORMAT = 1
# The version of the function that computes a kernel's `source`. Raise it when that changes, and keep the old one.
IDENTITY = 2
NAME_RULE = "up to 100 letters, digits, `_`, `.` and `-`, starting with a letter or digit"


class Variant(Struct, frozen=True):
    specialization: Specialization
    built: Built
    origins: tuple[Origin, ...]


class Dropped(Struct, frozen=True, omit_defaults=True):
    """A variant that failed. Its message is not part of the release: the store keeps that under `id`."""

    id: str
    specialization: Specialization
    origin: Origin
    kind: FailureKind
    rule: DropRule
    substitute: Specialization | None = None


class HostCall(Struct, frozen=True, omit_defaults=True):
    """A `call` entry, as far as preflight needs it to reach a kernel that is made at run time."""

    function: str
    call: Call
    setup: tuple[str, ...] = ()
    native_ops: tuple[str, ...] = ()


class Shard(Struct, frozen=True, omit_defaults=True):
    format: int
    target: str
    kernel: Kernel
    # A digest of the manifest's `env`. The values may be secret, so they are not stored.
    environment: str
    variants: tuple[Variant, ...]
    winners: tuple[Winner, ...] = ()
    dropped: tuple[Dropped, ...] = ()
    ops: dict[str, Op] = {}
    # By the entry's name.
    calls: dict[str, HostCall] = {}
    tuner: Tuner | None = None


class ShardRef(Struct, frozen=True, order=True, omit_defaults=True):
    """Enough about a shard to tell, without reading it, whether a launch needs it."""

    target: str
    name: str
    module: str
    source: str
    digest: str
    entries: tuple[str, ...]
    variants: int
    host_code: HostCodeKind = ""


class Root(Struct, frozen=True):
    format: int
    name: str
    toolchains: tuple[Toolchain, ...]
    targets: tuple[Target, ...]
    shards: tuple[ShardRef, ...]
    identity: int = 1
    # The version of each installed distribution that a kernel or a host function came from.
    libraries: dict[str, str] = {}


class Ref(Struct, frozen=True):
    name: str
    tag: str | None = None

    def __str__(self) -> str:
        return f"{self.name}:{self.tag}" if self.tag else self.name


def is_name(text: str) -> bool:
    # No regular expression, since compiling one would slow every start.
    is_spelled_right = text.isascii() and text[:1].isalnum() and all(it.isalnum() or it in "_.-" for it in text)
    return is_spelled_right and len(text) <= 100 and text != "sha256"


def parse_ref(text: str) -> Ref | str:
    """Parse a movable name, or a release's digest."""
    if is_digest(text):
        return text
    parts = text.split(":")
    if len(parts) > 2 or not all(map(is_name, parts)):
        raise UsageError(
            f"{text!r} is not a ref. Write NAME, NAME:TAG, or sha256: and 64 hex digits; a name or tag has {NAME_RULE}."
        )
    return Ref(*parts)


class Contents(Struct, frozen=True):
    """A release, with the shards of the targets that this store holds."""

    digest: str
    root: Root
    shards: tuple[Shard, ...]


class Tag(Struct, frozen=True, omit_defaults=True):
    ref: str
    release: str
    # What `rollback` goes back to, the latest first.
    history: tuple[str, ...]
    # Of the signed move that put it there; None if that was not signed.
    counter: int | None = None
