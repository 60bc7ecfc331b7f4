"""A validated manifest, with the source position of all that a later stage may find fault with."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import ClassVar, TypeAlias

from msgspec import Struct

from build_farm.model.calls import Call
from build_farm.model.errors import Position, Problem
from build_farm.model.ops import Contract, Op
from build_farm.model.shapes import ENDLESS, Shape, Values
from build_farm.model.shapes.expressions import parse_formula
from build_farm.model.targets import Target
from build_farm.model.values import Config, Value, value_key
from build_farm.model.variants import EntryKind

MAX_VARIANTS = 250_000
# A config key in a C++ kernel's `function`.
PLACEHOLDER = re.compile(r"\{\s*([A-Za-z_]\w*)\s*\}")


def span(first: int, last: int | None) -> Values:
    """The values from `first` to `last`, both included. None is unbounded."""
    return Values(((first, ENDLESS if last is None else last + 1, 1),))


class TableRow(Struct, frozen=True):
    # Relative to the manifest, since it goes into the release.
    file: str
    # A JSON table's bucket. A CSV row has none, and is named by its line.
    bucket: str
    line: int
    # None serves every target.
    target: str | None
    # The sizes other than M. Each is one range.
    shape: Shape
    # One range. It is None if the row has no M, or if no M reaches its bucket.
    m: Values | None

    @property
    def label(self) -> str:
        return self.bucket or f"line {self.line}"

    @property
    def least_m(self) -> int:
        return 0 if self.m is None else self.m.ranges[0][0]

    def serves(self, target: str) -> bool:
        return self.target in (None, target)


def row_names(rows: Iterable[TableRow]) -> tuple[str, ...]:
    """Name rows for `Origin.rows`. Buckets sort by M and not by line, so that reformatting changes no release."""
    ordered = sorted(rows, key=lambda row: (row.file, row.least_m if row.bucket else row.line, row.bucket))
    return tuple(dict.fromkeys(f"{row.file}, {row.label}" for row in ordered))


def row_shapes(rows: Iterable[TableRow]) -> tuple[Shape, ...]:
    """The shapes for `Origin.covers`. Rows that differ only in M make one shape."""
    runs: dict[tuple[tuple[str, Values], ...], list[tuple[int, int, int]]] = {}
    for row in sorted((row for row in rows if row.shape or row.m is not None), key=lambda row: row.least_m):
        joined = runs.setdefault(tuple(sorted(row.shape.items())), [])
        for start, stop, _ in () if row.m is None else row.m.ranges:
            if joined and start <= joined[-1][1]:
                start, stop = joined[-1][0], max(stop, joined.pop()[1])
            joined.append((start, stop, 1))
    return tuple(({"M": Values(tuple(runs[rest]))} if runs[rest] else {}) | dict(rest) for rest in sorted(runs))


class Setting(Struct, frozen=True):
    value: Value
    at: Position


class Row(Struct, frozen=True):
    """Names with values: a signature, a config, or an exclude rule."""

    settings: dict[str, Setting]
    at: Position
    # Set on a config that comes from a tuned table.
    table: TableRow | None = None

    def matches(self, values: Config) -> bool:
        """For a rule: whether each name that it sets has one of its alternatives among `values`."""
        return all(
            name in values and value_key(values[name]) in map(value_key, setting.value)
            for name, setting in self.settings.items()
        )

    def serves(self, target: Target) -> bool:
        return self.table is None or self.table.serves(target.name)


class Pin(Struct, frozen=True):
    """An `@autotune` winner."""

    when: Row
    config: Row
    # In a `call` entry: the kernel that it is for, and the target on which it was recorded.
    kernel: str = ""
    target: str = ""


class CppSource(Struct, frozen=True):
    """How to compile and launch a C++ kernel. Paths are from the manifest's folder, and sizes are expressions."""

    function: Setting
    include: tuple[str, ...]
    # By back end.
    flags: dict[str, tuple[Setting, ...]]
    block: tuple[Setting, ...]
    dynamic_lds_bytes: Setting


class _Entry(Struct, frozen=True, kw_only=True, tag_field="is"):
    kind: ClassVar[EntryKind]

    name: str
    at: Position
    # What the key of its kind names, and where: a kernel or host function as `MODULE:NAME`, or else a file.
    kernel: str
    kernel_at: Position
    targets: tuple[Target, ...]
    limits: dict[str, int]
    env: dict[str, str]
    # The modules that are imported before its own.
    setup: tuple[Setting, ...] = ()
    # The native modules and ops that get stand-ins.
    native_ops: tuple[str, ...] = ()
    # Each value of a rule is a list of alternatives. A rule may also name a `kernel`.
    known_failures: tuple[Row, ...] = ()
    generalize: bool = False
    # The names of the constexprs to pass at run time.
    dynamic: tuple[Setting, ...] = ()
    # Set where `kernel` is a C++ file.
    cpp: CppSource | None = None

    @property
    def module(self) -> str:
        """The module or file that it imports, if any."""
        return "" if self.cpp else self.kernel.rpartition(":")[0]


class KernelEntry(_Entry, frozen=True, kw_only=True, tag="kernel"):
    """A kernel, with the types and configs to build it for."""

    kind: ClassVar[EntryKind] = "kernel"

    signatures: tuple[Row, ...]
    configs: tuple[Row, ...]
    matrix: dict[str, tuple[Setting, ...]] = {}
    # Each value of a rule is a list of alternatives.
    excludes: tuple[Row, ...] = ()
    winners: tuple[Pin, ...] = ()
    fallbacks: tuple[Row, ...] = ()

    def combinations(self, target: Target) -> Iterator[tuple[dict[str, Setting], dict[str, Setting], Row]]:
        """Yield the types, the config and the config's row for each signature, config and point of the matrix."""
        rows = [row for row in self.configs if row.serves(target)]
        for signature, row, point in product(self.signatures, rows, product(*self.matrix.values())):
            types = {name: item for name, item in signature.settings.items() if item.value != "constexpr"}
            yield types, row.settings | dict(zip(self.matrix, point, strict=True)), row

    def launch_of(self, combination: int) -> int | str:
        """Name the launch that a combination is for. Of the variants of one launch, any one is enough."""
        return combination

    def is_excluded(self, settings: dict[str, Setting], target: Target, defaults: Config | None = None) -> bool:
        values = (defaults or {}) | {name: setting.value for name, setting in settings.items()}
        return any(rule.matches(values | {"target": target.name}) for rule in self.excludes)


class RecordedEntry(KernelEntry, frozen=True, kw_only=True, tag="recording"):
    """One kernel of a recording. Each config is a launch that was seen, so `@autotune` adds nothing to it."""

    kind: ClassVar[EntryKind] = "recording"

    # The compiler's settings at those launches.
    knobs: dict[str, str] = {}
    # For each config: the name that it shares with the others that one autotuned launch chooses from, if any.
    tunings: tuple[str, ...] = ()
    # Each config is a call of `triton.compile`, and not a launch.
    direct: bool = False

    def launch_of(self, combination: int) -> int | str:
        return (self.tunings and self.tunings[combination]) or combination


class SourceEntry(KernelEntry, frozen=True, kw_only=True, tag="source"):
    """A HIP or CUDA kernel, with the configs to build it for. Its one signature is empty."""

    kind: ClassVar[EntryKind] = "source"


class OpEntry(KernelEntry, frozen=True, kw_only=True, tag="op"):
    """The variants of an op for one target, signature and set of constants."""

    kind: ClassVar[EntryKind] = "op"

    op: Op


class CallEntry(_Entry, frozen=True, kw_only=True, tag="call"):
    """A host function, which is traced."""

    kind: ClassVar[EntryKind] = "call"

    call: Call
    fallbacks: tuple[Row, ...] = ()
    winners: tuple[Pin, ...] = ()


class PrebuiltEntry(_Entry, frozen=True, kw_only=True, tag="objects"):
    """Existing code objects, by their paths from the manifest's folder."""

    kind: ClassVar[EntryKind] = "objects"

    files: tuple[str, ...]
    # Empty leaves it to the object, or to the launch.
    block: tuple[int, ...] = ()
    dynamic_lds_bytes: int = 0
    # The kernels to take, by symbol or C++ name. Empty takes all.
    functions: tuple[Setting, ...] = ()
    # The name and type of each argument, in order.
    signature: Row | None = None


class CaptureEntry(_Entry, frozen=True, kw_only=True, tag="capture"):
    """A host function whose library compiles for itself. Its modules are imported only once the variables are set."""

    kind: ClassVar[EntryKind] = "capture"

    call: Call
    # For each variable, the patterns of the files to keep from its folder.
    capture: dict[str, tuple[str, ...]]
    # In place of `setup`.
    modules: tuple[str, ...]
    # The build's own variables that say where compilers are, such as PATH, unless `env` sets them.
    tool_variables: dict[str, str]

    @property
    def module(self) -> str:
        return ""


class FilesEntry(_Entry, frozen=True, kw_only=True, tag="files"):
    """Host code that exists already. It comes from a recording, and has no manifest key."""

    kind: ClassVar[EntryKind] = "files"

    # As in `HostFiles`.
    folder: str
    requires: dict[str, str] = {}
    # For each path inside the folder, the file that holds its bytes.
    files: dict[str, str]


Entry: TypeAlias = (
    KernelEntry | CaptureEntry | FilesEntry | RecordedEntry | SourceEntry | OpEntry | CallEntry | PrebuiltEntry
)


class OpRow(Row, frozen=True, eq=False, dict=True):
    """A config of an op, with the calls that it is for."""

    # The least and the greatest value of some sizes, as in a Bucket.
    bounds: dict[str, tuple[int, int | None]] = {}
    # The dtypes, and the presence of optional tensors, that it is limited to.
    only: dict[str, list[str | bool]] = {}
    # The keys under `ignore` that an expression reads.
    host_values: Config = {}
    # Which of the op's `kernels` it is for, if the op has several.
    kernel: str = ""

    @cached_property
    def values(self) -> Config:
        return self.host_values | {name: setting.value for name, setting in self.settings.items()}

    @property
    def name(self) -> str:
        return row_names([self.table])[0] if self.table else ""

    @property
    def rank(self) -> tuple[int, bool, bool]:
        """Of the rows that hold a shape, those of the highest rank are its bucket."""
        table = self.table
        return (len(table.shape), not table.bucket, table.target is not None) if table else (0, False, False)


class OpSpec(_Entry, frozen=True, kw_only=True):
    """An op as its manifest states it. The value of each setting is an expression, except in `literals`."""

    contract: Contract
    passed: dict[str, Setting]
    # The parameters that are passed as 64 bits, however small their values.
    wide: set[str]
    constants: dict[str, Setting]
    literals: dict[str, Setting]
    requires: tuple[Setting, ...]
    grid: tuple[Setting, ...]
    rows: tuple[OpRow, ...]
    # An op with several `kernels` has one of these for each, with all the rows.
    label: str = ""

    def names_read(self) -> set[str]:
        expressions = (*self.passed.values(), *self.constants.values(), *self.requires, *self.grid)
        return {name for setting in expressions for name in parse_formula(setting.value)[1]}


class Outline(Struct, frozen=True):
    """A summary of one entry as it is written. It replaces the entry when the reader skips that."""

    name: str
    # Of the entry and the top-level keys. It stays the same if either only moves to other lines.
    digest: str
    # The line of the entry, and then that of each top-level key.
    lines: tuple[int, ...]
    targets: tuple[str, ...]
    is_recording: bool
    warnings: tuple[Problem, ...]
    # The state of each file or variable that reading it looked at.
    inputs: dict[str, str]
    # Set where it was not read: how many variants it lists.
    skipped: int | None = None


class Manifest(Struct, frozen=True):
    name: str
    at: Position
    folder: str
    python_path: tuple[str, ...]
    entries: tuple[Entry, ...]
    warnings: tuple[Problem, ...] = ()
    # The planner replaces these with entries.
    ops: tuple[OpSpec, ...] = ()
    outlines: tuple[Outline, ...] = ()
    # As an outline's, for the file itself and its top-level keys.
    inputs: dict[str, str] = {}

    @property
    def skipped(self) -> list[Outline]:
        return [outline for outline in self.outlines if outline.skipped is not None]
