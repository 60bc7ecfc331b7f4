"""What the API returns and reports render."""

from collections.abc import Iterable
from typing import Literal, Protocol

from msgspec import Struct

from build_farm.model.arguments import show_argument
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import ManifestError, Position, Problem, listing
from build_farm.model.targets import Target
from build_farm.model.values import Config, show_config
from build_farm.model.variants import Built, DropRule, Failed, Kernel, Origin, Specialization

Status = Literal["built", "cached", "failed", "dropped"]
Difference = Literal["source", "ir", "bytes", "launch", "unknown"]
FindingStatus = Literal["ok", "mismatch", "unchecked"]


def variant_id(release: str, target: str, kernel: Kernel, specialization: Specialization, origin: Origin) -> str:
    """The id that `--only` and `show` take. It does not depend on any source, so it outlives an edit."""
    which = [str(kernel), str(origin.ordinal or "")] if origin.kind in ("call", "recording") else []
    which += [show_config(specialization.knobs)] if which and specialization.knobs else []
    which += [origin.config["kernel"]] if origin.kind == "op" and "kernel" in origin.config else []
    # A function among the arguments is shown by its name.
    arguments = [show_argument(argument) for argument in specialization.arguments]
    return hex_of(fingerprint(release, origin.entry, target, which, arguments, show_config(specialization.options)))[
        :12
    ]


class PlannedVariant(Struct, frozen=True):
    """`id` is what `--only` takes. It stays the same when the kernel's source changes."""

    id: str
    release: str
    at: Position
    target: Target
    kernel: Kernel
    specialization: Specialization
    origin: Origin
    # The manifest's path as the user gave it. `at` may lie in a table or a recording.
    manifest: str = ""

    @property
    def name(self) -> str:
        return self.origin.entry

    @property
    def config(self) -> Config:
        return self.origin.config

    @property
    def timing_key(self) -> str:
        return f"{self.target.name} {self.kernel}"


class Coverage(Struct, frozen=True):
    """What one kernel's variants serve. A config here is one with its set of types."""

    configs: int
    # The configs that are served for any shape and alignment.
    general: int
    # The arguments of which the other configs assume an alignment, a size class or the value 1.
    assumed: tuple[str, ...]
    # The least and the greatest value of each dynamic constexpr.
    dynamic: dict[str, tuple[int, int]]
    # The constexprs that are compiled in.
    constexprs: tuple[str, ...]


class Share(Struct, frozen=True):
    """One kernel's variants for one entry and target."""

    release: str
    name: str
    target: str
    kernel: str
    variants: int
    # For each argument or option that multiplies them, how many would be left if it did not vary.
    without: dict[str, int]
    # CPU time for a cold build, and whether it rests on this machine's earlier builds.
    seconds: float
    measured: bool
    # None for a toolchain that cannot generalize.
    coverage: Coverage | None = None
    # For each constexpr that multiplies them and can be dynamic, how many would be left if it were.
    could_be_dynamic: dict[str, int] = {}


class Cause(Struct, frozen=True):
    """An input in which a variant differs from the one that was in its place."""

    kind: Literal[
        "source",
        "config",
        "table row",
        "signature",
        "shapes",
        "settings",
        "env",
        "toolchain",
        "entry",
        "target",
        "cache",
    ]
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Forecast(Struct, frozen=True):
    store: str
    # For each manifest's name, the digest of the release that it was compared with, if there is one.
    against: dict[str, str | None]
    # By its id, each variant that the build cache lacks.
    causes: dict[str, tuple[Cause, ...]]


class Timed(Struct, frozen=True):
    """An autotuned kernel, some of whose launches would time its configs."""

    kernel: str
    target: str
    # The most that one launch would time.
    configs: int
    # Some launch has no winner, whatever the values of its run-time arguments.
    always: bool
    # The run-time arguments for which winners are pinned at certain values only.
    unless: tuple[str, ...]

    def __str__(self) -> str:
        if self.always:
            return f"would time up to {self.configs} configs: no winner is pinned"
        names = listing(f"`{name}`" for name in self.unless)
        return f"would time up to {self.configs} configs, except at the pinned values of {names}"


class Plan(Struct, frozen=True):
    variants: tuple[PlannedVariant, ...]
    warnings: tuple[Problem, ...]
    shares: tuple[Share, ...]
    cores: int
    # The points at which host code was called. It is 0 where every trace came from the cache.
    traced: int
    # None where there is no store to look in.
    forecast: Forecast | None = None
    timed: tuple[Timed, ...] = ()

    @property
    def estimated_seconds(self) -> float:
        return sum(share.seconds for share in self.shares) / self.cores


class VariantResult(Struct, frozen=True):
    variant: PlannedVariant
    status: Status
    # A variant that compiles but does not fit has both.
    built: Built | None = None
    failure: Failed | None = None
    dropped_by: DropRule | None = None
    substitute: PlannedVariant | None = None
    # The targets of this build on which the same config is fine, and the command that builds just this one.
    builds_on: tuple[str, ...] = ()
    rebuild: str = ""
    # How long it took to compile; 0 where the cache, or an equal variant of this build, had the result.
    seconds: float = 0.0


class BuildResult(Struct, frozen=True):
    releases: dict[str, str]
    moved: tuple[str, ...]
    compiled: int
    variants: tuple[VariantResult, ...]
    warnings: tuple[Problem, ...]
    # The seconds that planning, compiling and publishing took, by the clock.
    phases: dict[str, float] = {}
    # The cached variants that `all_variants=False` left out of `variants`.
    unlisted: int = 0

    @property
    def failures(self) -> list[VariantResult]:
        return [result for result in self.variants if result.status == "failed"]


class IncompletePlanError(ManifestError):
    """Some entries could not be imported or traced. `plan` has the others."""

    def __init__(self, problems: Iterable[Problem], plan: Plan) -> None:
        super().__init__(problems)
        self.plan = plan


class PlanProgress(Protocol):
    """Counts the entries that are imported or traced, once for each target."""

    def planned(self, size: int) -> None: ...

    def moved(self, size: int) -> None: ...


class Progress(Protocol):
    """Receives a build's progress, from one thread."""

    def planned(self, variants: int, to_compile: int) -> None: ...

    def finished(self, variant: PlannedVariant, outcome: Built | Failed, seconds: float) -> None: ...


class Verification(Struct, frozen=True):
    releases: int
    objects: int
    damage: tuple[str, ...]


class Finding(Struct, frozen=True):
    """One thing that a preflight looked at."""

    subject: str
    status: FindingStatus
    detail: str


class Diagnosis(Struct, frozen=True):
    """One thing that `doctor` looked for."""

    subject: str
    found: str
    # What is wrong with it, and what to do. Empty if nothing is.
    problem: str = ""


class Recompiled(Struct, frozen=True):
    """A variant of a release, and what its sources give now."""

    id: str
    release: str
    name: str
    target: str
    kernel: str
    config: Config
    settings: dict[str, str]
    # `missing` is a variant that the manifest no longer yields.
    status: Literal["same", "different", "failed", "missing"]
    # The first step at which it is not what the release holds. Format 1 stores too little to tell.
    differs: Difference | None
    detail: str
    # The digests of the stored code object and of the new one.
    stored: str
    compiled: str | None


class Reproduction(Struct, frozen=True):
    # For each manifest's name, the digest of the release that was checked.
    releases: dict[str, str]
    # The number of variants that the sample was drawn from, and its seed. With no sample, the seed is None.
    total: int
    seed: int | None
    variants: tuple[Recompiled, ...]
    # The releases' targets that the store does not hold.
    not_compared: tuple[str, ...]

    @property
    def failures(self) -> list[Recompiled]:
        return [variant for variant in self.variants if variant.status != "same"]


class Limit(Struct, frozen=True, order=True):
    """A place at which the virtual GPU guessed, so that a real one may lead to other launches."""

    call_site: str
    cause: str

    def __str__(self) -> str:
        return f"{self.call_site} {self.cause}"


class Missed(Struct, frozen=True, order=True):
    """A launch that a release would not serve."""

    target: str
    kernel: str
    call_site: str
    # The name and the message of the error that serving would raise.
    error: str
    message: str


class VirtualRun(Struct, frozen=True):
    """What a command did on the virtual GPU of one target."""

    target: str
    exit_code: int
    # Those that it launched, with every config of an autotuned launch.
    variants: int
    limits: tuple[Limit, ...]
    misses: tuple[Missed, ...]

    @property
    def is_complete(self) -> bool:
        return not self.exit_code and bool(self.variants)


class Checked(Struct, frozen=True):
    runs: tuple[VirtualRun, ...]

    @property
    def misses(self) -> tuple[Missed, ...]:
        return tuple(miss for run in self.runs for miss in run.misses)

    @property
    def exit_code(self) -> int:
        """1 for a miss. 2 where the command failed or launched nothing, since that proves too little."""
        return 1 if self.misses else 0 if all(run.is_complete for run in self.runs) else 2


class Recorded(Struct, frozen=True):
    """How a recorded command ended, and what its recording now holds."""

    exit_code: int
    variants: int
    winners: int
    # The reason for each kernel that no release can serve.
    unservable: dict[str, str]
    # Empty for a command that ran on a real GPU.
    runs: tuple[VirtualRun, ...] = ()
    # Each C, C++, CUDA or HIP compile: the function that started it, and what it built.
    cpp_compiles: tuple[tuple[str, str], ...] = ()


# What `gc` keeps: earlier releases of each ref, and all that is younger than this.
DEFAULT_KEEP = 3
DEFAULT_AGE = "1d"


class TransferProgress(Protocol):
    """Receives a transfer's progress, in bytes, from any thread."""

    def planned(self, size: int) -> None: ...

    def moved(self, size: int) -> None: ...


class Transfer(Struct, frozen=True):
    release: str
    # The ref that now names it at the destination; None where none was moved.
    ref: str | None
    source: str
    destination: str
    targets: tuple[str, ...]
    # The release's targets that the destination does not hold.
    lacking: tuple[str, ...]
    # Code objects that were moved, those that were there already, and the compressed size of all that was moved.
    moved: int
    reused: int
    bytes: int
    # The trusted key that signed it; None where no keys are trusted, so that nothing was checked.
    signed_by: str | None
    # Of the ref's signed move at the destination; None if no ref was moved, or the move is not signed.
    counter: int | None = None


class Wheel(Struct, frozen=True):
    file: str
    # What `pip install` calls it.
    project: str
    version: str
    target: str
    bytes: int


class Wheels(Struct, frozen=True):
    release: str
    name: str
    wheels: tuple[Wheel, ...]


class Signed(Struct, frozen=True):
    release: str
    key: str


class Collected(Struct, frozen=True):
    """What `gc` removed, or in a dry run would remove."""

    dry_run: bool
    releases: tuple[str, ...]
    files: tuple[str, ...]
    bytes: int
    kept: int
    # When the oldest writer that may still be running began. Newer files were kept.
    claimed_since: float | None
    # Those of `files` that are packs whose used blobs were moved to others. `bytes` is net of the new packs.
    repacked: tuple[str, ...] = ()


class Starter(Struct, frozen=True):
    """A manifest that `init` wrote."""

    file: str
    schema: str
    entries: tuple[str, ...]
    # Why each of the other kernels or modules is only a comment there.
    left_out: dict[str, str]
