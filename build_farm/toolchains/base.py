"""The contract between the build and a toolchain. A `Compiler` runs in a worker, never in the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.abi import Launch
from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import CallEntry, CaptureEntry, Entry
from build_farm.model.variants import Built, Failed, Kernel, Origin, Specialization, Toolchain, Tuner, Winner
from build_farm.toolchains.common.guesses import Discovery

if TYPE_CHECKING:  # The coordinator imports this module, and never traces.
    from build_farm.trace.tracer import Tracer


class Installation(Struct, frozen=True):
    toolchain: Toolchain
    # A digest of its native files. It keys the build cache only, since it differs between Python versions.
    native: str
    # For an external compiler: where its parts are, for `Compiler.tools`, and the files that were identified.
    tools: str = ""
    files: tuple[str, ...] = ()


class Bound(Struct, frozen=True):
    """One variant of an entry."""

    specialization: Specialization
    origin: Origin
    at: Position
    # The launches that it can serve. Those under `@autotune` have several variants, of which one must build.
    groups: tuple[int, ...] = ()
    # No launch depends on it alone.
    optional: bool = False
    fallbacks: "tuple[Bound, ...]" = ()


def grouped(variants: dict[str, Bound], groups: Iterable[Collection[str]]) -> dict[str, Bound]:
    """Give the variants their `groups`. Each group has the keys of the variants that can serve one launch."""
    member_of: dict[str, list[int]] = {}
    alone: set[str] = set()
    for number, keys in enumerate(groups):
        alone.update(keys if len(keys) == 1 else ())
        for key in keys if len(keys) > 1 else ():
            member_of.setdefault(key, []).append(number)
    return variants | {
        key: replace(variants[key], groups=tuple(numbers), optional=key not in alone)
        for key, numbers in member_of.items()
    }


class Binding(Struct, frozen=True):
    """An entry's variants on one target. `kernel` is None where it could not be imported."""

    kernel: Kernel | None = None
    variants: tuple[Bound, ...] = ()
    problems: tuple[Problem, ...] = ()
    # Names that reach the code object's symbols, though they are not part of the kernel's identity.
    symbols: tuple[str, ...] = ()
    # The files that its jobs read, each under a key of the toolchain's choice, such as a digest that an option names.
    files: dict[str, str] = {}
    winners: tuple[Winner, ...] = ()
    warnings: tuple[Problem, ...] = ()
    # What the identity of the kernel, or of a constant that it is passed, could not capture.
    gaps: tuple[str, ...] = ()
    tuner: Tuner | None = None
    # What else its jobs need, as plain data. The kernel's identity or `symbols` must cover it.
    context: dict[str, Any] = {}


class JobResult(Struct, frozen=True, omit_defaults=True):
    """The result of one job, from the worker all the way to the builder."""

    outcome: Built | Failed
    # Empty where the outcome is the job's `previous` one.
    code: bytes = b""
    # All that a failed job printed.
    log: str = ""
    ran_back_end: bool = False
    seconds: float = 0.0
    # The front end's inputs that this worker has not reported yet, with their states; None if not all are files.
    inputs: dict[str, str] | None = None
    # The worker has grown, and a fresh one should take its place.
    needs_restart: bool = False
    # The files of host code that go with `code`.
    files: tuple[bytes, ...] = ()


class Job(Struct, frozen=True):
    """One compile. `kernel` is as the manifest names it, and `source` is the identity that it must still have."""

    toolchain: str
    kernel: str
    source: str
    specialization: Specialization
    # As its binding has them.
    files: dict[str, str] = {}
    # For a traced variant: the entry and the point whose call yields the kernel, which may have no name to import.
    replay: tuple[CallEntry, int] | None = None
    # Jobs with the same scope run the same imports and host code, so they may share a worker and its work.
    scope: str = ""
    # An earlier outcome, which still holds if the front end gives the same IR.
    previous: Built | Failed | None = None
    # `check` stops after the front end. `reference` compiles with `Ir.reference`, in a fresh worker.
    mode: Literal["build", "check", "reference"] = "build"
    # A rule may drop its failure, so that must be shown not to be the machine's.
    may_fail: bool = False
    # As its binding has it.
    context: dict[str, Any] = {}
    # Such a job uses this machine's compilers, and a worker of its own.
    capture: CaptureEntry | None = None


class Compiled(Struct, frozen=True):
    """A compiler's output, before it is checked. The checks fill in a typed launch's `offsets` from the ELF."""

    code: bytes
    launch: Launch
    tensor_memory_columns: int = 0
    # For a host launcher: each launch that it makes. A size that is not fixed is 0.
    inner_launches: tuple[Launch, ...] = ()
    ran_back_end: bool = True
    # For `HostFiles`: the bytes of each, and what goes into `Built.inputs`.
    files: tuple[bytes, ...] = ()
    inputs: dict[str, str] = {}


class Ir(Struct, frozen=True):
    """A front end's output."""

    # Of the IR and all else that the back end reads, within one installation. It holds no path.
    digest: str
    # Runs the back end. It may also kill the process, or print an error and go on.
    compile: Callable[[], Compiled | Failed]
    # Compiles as the compiler's own users do, where `compile` takes a shorter way.
    reference: Callable[[], Compiled | Failed] | None = None


# Takes a file suffix and the IR that goes into the next stage, and keeps it for a bug report, even after a crash.
KeepIr: TypeAlias = Callable[[str, str], None]

_CHANGED = "the kernel's source changed during the build, or its host function is not deterministic"
SOURCE_CHANGED = Failed("source", _CHANGED, _CHANGED, "build again", cacheable=False)


class FileWatch(Protocol):
    """The files that a worker has read, looked for or listed. An item is `HOW:PATH`."""

    def items(self) -> list[str]: ...

    def portable_state(self, item: str) -> str:
        """Summarize an item, alike on any machine that has the same file."""

    def mark_incomplete(self) -> None:
        """Note that the job depends on more than these files, so the local cache must not keep its result."""


class Compiler(ABC):
    """A toolchain set up for one target, in a process that serves no other. It reports launches to the tracer."""

    # For an external compiler: its installation's `tools`.
    tools = ""
    # The worker sets it.
    watch: FileWatch

    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer
        self.target = tracer.target

    @abstractmethod
    def owns(self, entry: Entry) -> bool:
        """Whether the entry names a kernel of this toolchain. The entry's module is imported already."""

    @abstractmethod
    def expand(self, entry: Any) -> Sequence[Binding]:
        """List the variants of each kernel of an entry that it owns, with all that is wrong."""

    @abstractmethod
    def front_end(self, job: Job, keep_ir: KeepIr) -> Ir | Failed:
        """Start a compile, without the compiler's own cache."""

    def is_device_function(self, function: object) -> bool:
        """Whether this is a kernel, which a `call` entry cannot call."""
        return False

    def discover(self, module: str) -> Discovery | None:
        """Find a module's kernels for `init`, if this toolchain can."""
        return None
