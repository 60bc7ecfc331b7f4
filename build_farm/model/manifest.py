"""A validated manifest, with the source position of all that a later stage may find fault with."""

from msgspec import Struct

from build_farm.model.calls import Call
from build_farm.model.errors import Position, Problem
from build_farm.model.ops import Op
from build_farm.model.tables import TableRow
from build_farm.model.targets import Target
from build_farm.model.values import Config, Value, value_key

MAX_VARIANTS = 250_000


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


class Objects(Struct, frozen=True):
    """Existing code objects, by their paths from the manifest's folder, and how they are launched."""

    files: tuple[str, ...]
    # Empty leaves it to the object, or to the launch.
    block: tuple[int, ...] = ()
    dynamic_lds_bytes: int = 0


class Entry(Struct, frozen=True):
    name: str
    at: Position
    kernel: str
    kernel_at: Position
    signatures: tuple[Row, ...]
    configs: tuple[Row, ...]
    matrix: dict[str, tuple[Setting, ...]]
    # Each value of a rule is a list of alternatives.
    excludes: tuple[Row, ...]
    targets: tuple[Target, ...]
    limits: dict[str, int]
    env: dict[str, str]
    winners: tuple[Pin, ...] = ()
    # Each config is one launch that was seen, with its argument types, so `@autotune` adds nothing to it.
    recorded: bool = False
    # Set where `kernel` names a host function.
    call: Call | None = None
    fallbacks: tuple[Row, ...] = ()
    # Rules like those of `excludes`, which may also name a `kernel`.
    known_failures: tuple[Row, ...] = ()
    # Set on an entry that follows from one of the manifest's `ops`.
    op: Op | None = None
    # The modules that are imported before its own.
    setup: tuple[Setting, ...] = ()
    objects: Objects | None = None


class Manifest(Struct, frozen=True):
    name: str
    at: Position
    folder: str
    python_path: tuple[str, ...]
    entries: tuple[Entry, ...]
    warnings: tuple[Problem, ...] = ()
