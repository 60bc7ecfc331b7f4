"""Kernels, their variants, and the outcome of compiling one."""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.abi import HostCodeKind, HostFile, HostFiles, HostLaunch, Launch
from build_farm.model.arguments import Argument, Constant, parse_type, show_argument
from build_farm.model.encoding import fingerprint
from build_farm.model.shapes import Shape, shown_shapes
from build_farm.model.values import Config, value_key


class Toolchain(Struct, frozen=True, order=True):
    """Named by its Python sources: the native library of one release differs between Python versions."""

    name: str
    version: str
    sources: str


class Parameter(Struct, frozen=True, omit_defaults=True):
    name: str
    constexpr: bool = False
    default: Constant | None = None


class Kernel(Struct, frozen=True, omit_defaults=True):
    """One kernel function, as a toolchain sees it for one target and environment."""

    toolchain: str
    module: str
    name: str
    source: str
    parameters: tuple[Parameter, ...]
    # The back end's compiler options, with their defaults.
    options: Config
    # Options that only another vendor's back end knows. A launch may name them, to no effect.
    foreign_options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


class Specialization(Struct, frozen=True, omit_defaults=True):
    """An argument for each parameter of a kernel, and the compiler options that differ from the default."""

    arguments: tuple[Argument, ...]
    options: Config = {}
    # The digest of the compiler's input, where the kernel's `source` does not decide that: FlyDSL's IR.
    program: str = ""
    # The compiler's settings that differ from the default, by variable. A file or a function is given by a digest.
    knobs: dict[str, str] = {}

    @property
    def key(self) -> str:
        return value_key(self)

    def signature(self, kernel: Kernel) -> dict[str, str]:
        pairs = zip(kernel.parameters, self.arguments, strict=True)
        return {parameter.name: show_argument(item) for parameter, item in pairs if not parameter.constexpr}

    def chosen(self, kernel: Kernel) -> Config:
        """Every constexpr that is compiled in, and the compiler options that differ from the default."""
        pairs = zip(kernel.parameters, self.arguments, strict=True)
        constexprs = {p.name: item.value for p, item in pairs if p.constexpr and isinstance(item, Constant)}
        return constexprs | {name: value for name, value in self.options.items() if name not in constexprs}

    def dynamic(self, kernel: Kernel) -> dict[str, range]:
        """The constexprs that are passed at run time, with the values that each may take."""
        pairs = zip(kernel.parameters, self.arguments, strict=True)
        types = {p.name: parse_type(item) for p, item in pairs if p.constexpr and isinstance(item, str)}
        return {name: type_.values for name, type_ in types.items() if type_.values}

    def settings(self, kernel: Kernel) -> Config:
        """Every constexpr and every compiler option."""
        return kernel.options | self.chosen(kernel)


EntryKind: TypeAlias = Literal["kernel", "call", "recording", "objects", "source", "files", "capture", "op"]

# `common`: what all of its config's variants assume. `layout`: pointers, strides and widths. `none`: nothing.
Generality: TypeAlias = Literal["common", "layout", "none"]


class Origin(Struct, frozen=True, omit_defaults=True):
    """Why a variant exists: the manifest entry that asks for it, and with what config."""

    entry: str
    config: Config
    # None in a release of format 1, which did not store it.
    kind: EntryKind | None = None
    # The constexprs that `@heuristics` sets, which a caller of the loader must name.
    heuristics: tuple[str, ...] = ()
    # Its `@autotune` config runs host code before each launch, which the loader cannot.
    pre_hook: bool = False
    # The tuned table's rows that give this config, each as a file relative to the manifest and a bucket or line.
    rows: tuple[str, ...] = ()
    # The shapes that lead here.
    covers: tuple[Shape, ...] = ()
    # The entry did not ask for this config: it is a fallback for one that failed.
    fallback: bool = False
    # Its place among the entry's variants that only their source tells apart, such as closures of one function.
    ordinal: int = 0
    # The number of a point at which the entry's host function launches it.
    point: int | None = None
    # Set where `generalize` added it: what it still assumes.
    general: Generality | None = None
    # It was recorded from a call of `triton.compile`, and not from a launch.
    direct: bool = False

    @property
    def shapes(self) -> tuple[Config, ...]:
        """`covers` as it is printed."""
        return shown_shapes(self.covers)


class Tuner(Struct, frozen=True):
    """A kernel's `@autotune`: the arguments in its key, and the names that its configs set."""

    keys: tuple[str, ...]
    tuned: tuple[str, ...]


class Winner(Struct, frozen=True):
    """The `@autotune` config to take without timing, where the arguments have these values and dtypes."""

    when: Config
    config: Config


class Resources(Struct, frozen=True):
    """LDS and threads are for a work-group; registers, spills and scratch are for a thread."""

    lds_bytes: int
    threads: int
    registers: int
    spills: int
    scratch_bytes: int
    scalar_registers: int = 0
    scalar_spills: int = 0
    tensor_memory_columns: int = 0


class Built(Struct, frozen=True, omit_defaults=True, tag_field="is", tag="built"):
    digest: str
    size: int
    launch: Launch
    resources: Resources
    # The digest of the IR that it was compiled from. Format 1 has none.
    ir_digest: str = ""
    # For a capture, in the build cache only: the state of each file and program that it used.
    inputs: dict[str, str] = {}

    def stored(self) -> "Built":
        """Return it as a release stores it, without machine-specific fields."""
        if not (isinstance(self.launch, HostFiles) and (capture := self.launch.capture)):
            return self
        return replace(self, inputs={}, ir_digest=fingerprint(capture.recipes, capture.sources, capture.tools))

    @property
    def host_code(self) -> HostCodeKind:
        if isinstance(self.launch, HostFiles):
            return "files"
        return "launcher" if isinstance(self.launch, HostLaunch) else ""

    @property
    def files(self) -> tuple[HostFile, ...]:
        return self.launch.files if isinstance(self.launch, HostFiles) else ()

    @property
    def blobs(self) -> tuple[str, ...]:
        """The digest of each blob that a store must hold for it."""
        return self.digest, *(file.digest for file in self.files)


FailureKind: TypeAlias = Literal["source", "compile", "crash", "timeout", "memory", "machine", "resources"]

DropRule: TypeAlias = Literal["autotune", "fallbacks", "known_failures", "generalize"]


class Failed(Struct, frozen=True, omit_defaults=True, tag_field="is", tag="failed"):
    """Failures with the same kind and `cause` are reported together."""

    kind: FailureKind
    message: str
    cause: str
    remedy: str = ""
    log: str = ""
    # Triton's autotuner would pass over such a config.
    skippable: bool = False
    # It follows from the job alone, and not from the machine, so it may be cached or dropped.
    cacheable: bool = True
    # The files that hold the compiler's input, for a bug report.
    ir: tuple[str, ...] = ()
    # The intrinsics or instructions that the target lacks.
    lacks: tuple[str, ...] = ()
    # The digest of the IR on which the back end failed.
    ir_digest: str = ""

    @property
    def lasting(self) -> bool:
        """The name under which the API first gave `cacheable`."""
        return self.cacheable
