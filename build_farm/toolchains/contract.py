"""What the build asks of a toolchain. All of it runs in a worker, never in the coordinating process."""

from typing import Protocol

from msgspec import Struct

from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import Entry
from build_farm.model.targets import Target
from build_farm.model.variants import Failed, Kernel, Launch, Origin, Specialization, Toolchain, Winner


class Installation(Struct, frozen=True):
    toolchain: Toolchain
    # A digest of its native files. It keys the build cache only, since it differs between Python versions.
    native: str


class Bound(Struct, frozen=True):
    specialization: Specialization
    origin: Origin
    at: Position


class Binding(Struct, frozen=True):
    """An entry's variants on one target. `kernel` is None where it could not be imported."""

    kernel: Kernel | None = None
    variants: tuple[Bound, ...] = ()
    problems: tuple[Problem, ...] = ()
    # Names that reach the code object's symbols, though they are no part of the kernel's identity.
    symbols: tuple[str, ...] = ()
    # The file behind each content digest that an option names.
    files: dict[str, str] = {}
    winners: tuple[Winner, ...] = ()
    warnings: tuple[Problem, ...] = ()


class Job(Struct, frozen=True):
    """One compile. `kernel` is as the manifest names it, and `source` is the identity it must still have."""

    kernel: str
    source: str
    specialization: Specialization
    files: dict[str, str]


class Compiled(Struct, frozen=True):
    """A compiler's output. The build fills in `launch.offsets`, from the ELF."""

    code: bytes
    launch: Launch
    tensor_memory_columns: int


class Compiler(Protocol):
    """A toolchain set up for one target, in a process that serves no other."""

    target: Target

    def load(self, entry: Entry) -> Problem | None:
        """Import the entry's kernel. All are loaded before any is bound: one import may change another's constants."""

    def bind(self, entry: Entry) -> Binding:
        """List the entry's variants, reporting all that is wrong."""

    def compile(self, job: Job) -> Compiled | Failed:
        """Compile without any cache. It may also kill the process, or print an error and go on."""
