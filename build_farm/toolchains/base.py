"""What the build asks of a toolchain. All of it runs in a worker, never in the coordinating process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from build_farm.model.abi import Launch
from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import CallEntry
from build_farm.model.variants import Built, Failed, Kernel, Origin, Specialization, Toolchain, Winner


class Installation(Struct, frozen=True):
    toolchain: Toolchain
    # A digest of its native files. It keys the build cache only, since it differs between Python versions.
    native: str


class Bound(Struct, frozen=True):
    specialization: Specialization
    origin: Origin
    at: Position
    # The launches that it can serve. Those under `@autotune` have several variants, of which one must build.
    groups: tuple[int, ...] = ()
    # No launch depends on it alone.
    optional: bool = False
    fallbacks: "tuple[Bound, ...]" = ()
    # The number of a point at which the entry's host function launches it.
    point: int | None = None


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


class PreviousResult(Struct, frozen=True):
    """What a job came to before its kernel was edited."""

    ir: str
    built: Built
    seconds: float


class Job(Struct, frozen=True):
    """One compile. `kernel` is as the manifest names it, and `source` is the identity it must still have."""

    kernel: str
    source: str
    specialization: Specialization
    files: dict[str, str]
    # For a traced variant: the entry and the point whose call yields the kernel, which may have no name to import.
    replay: tuple[CallEntry, int] | None = None
    toolchain: str = "triton"
    earlier: PreviousResult | None = None


class Compiled(Struct, frozen=True):
    """A compiler's output. The build fills in `launch.offsets`, from the ELF."""

    code: bytes
    launch: Launch
    tensor_memory_columns: int
    # Set where arguments are not passed as `model.abi` says: each launch to check. A size that is not fixed is 0.
    launches: tuple[Launch, ...] | None = None
    # A digest of the IR from which the rest followed, where the toolchain can tell.
    ir: str = ""
    ran_back_end: bool = True


class Unchanged(Struct, frozen=True):
    """The job's IR is that of `job.earlier`, so its result is too."""


# Takes a file suffix and the IR that goes into the next stage. It is on disk at once, so it outlives a crash.
Keep: TypeAlias = Callable[[str, str], None]

_CHANGED = "the kernel's source changed during the build, or its host function is not deterministic"
SOURCE_CHANGED = Failed("source", _CHANGED, _CHANGED, "build again", cacheable=False)


class Compiler(Protocol):
    """A toolchain set up for one target, in a process that serves no other. It reports launches to the Tracer."""

    def bind(self, entry: Any) -> Sequence[Binding]:
        """List the variants of each of the entry's kernels, reporting all that is wrong."""

    def compile(self, job: Job, keep: Keep) -> Compiled | Unchanged | Failed:
        """Compile without the compiler's own cache. It may also kill the process, or print an error and go on."""
