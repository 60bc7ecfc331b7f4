"""A table's rows as an op reads them: each with the shapes, dtypes and optional tensors that it is for."""

from dataclasses import dataclass, field
from functools import cached_property

from build_farm.manifest.entries.op_contract import dtype_named
from build_farm.manifest.fields import Fields
from build_farm.manifest.tables import Tuned
from build_farm.model.errors import Position, did_you_mean
from build_farm.model.manifest import Row, Setting
from build_farm.model.ops import Choices, Contract, element_on
from build_farm.model.tables import row_names
from build_farm.model.values import Config, Value, show_value

# Key columns that say where a row was tuned, and not what for.
_MACHINE_KEYS = ("gfx", "arch", "cu_num")


@dataclass(frozen=True, eq=False)
class Rule:
    # The config alone.
    row: Row
    bounds: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    # The choices that it is for, where it is not for all.
    only: dict[str, list[str | bool]] = field(default_factory=dict)
    # The keys under `ignore` that an expression reads.
    for_the_host: Config = field(default_factory=dict)

    @cached_property
    def values(self) -> Config:
        return self.for_the_host | {name: setting.value for name, setting in self.row.settings.items()}

    @property
    def name(self) -> str:
        return row_names([self.row.table])[0] if self.row.table else ""

    @property
    def rank(self) -> tuple[int, bool, bool]:
        """Of the rows that hold a shape, those of the highest rank are its bucket."""
        table = self.row.table
        return (len(table.shape), not table.bucket, table.target is not None) if table else (0, False, False)

    def refusal(self, choices: Choices, target: str) -> str | None:
        """The first of `choices` that it is not for."""
        for name in (name for name in self.only if name in choices):
            allowed = [
                element_on(it, target) if isinstance(it, str) else it for it in (*self.only[name], choices[name])
            ]
            if allowed.pop() not in allowed:
                return name
        return None


def rule_of(tuned: Tuned, contract: Contract, fields: Fields) -> Rule:
    source, record, row = tuned
    table, sizes = record.row, contract.covers[0]
    optional = [name for name, tensor in contract.tensors.items() if tensor.optional]
    spans = {key: (size, size) for key, size in table.shape.items()}
    # A table's first bucket serves an empty batch too.
    first = table.span.first if table.span and not (table.bucket and table.span.first == 1) else 0
    by_m = {"M": (first, table.span.last)} if table.span and (first or table.span.last or not table.bucket) else {}

    bounds = {}
    for key, span in (spans | by_m).items():
        name = source.rename[key].value if key in source.rename else key
        if name in sizes:
            bounds[name] = span
        elif key not in source.ignore and key not in source.where:
            remedy = did_you_mean(key, sizes, "`rename` it to one of `shapes`, or pick one value with `where`")
            fields.note(
                record.at, f"{table.label} is for certain values of `{key}`, which is no size of the op", remedy
            )

    settings = {name: setting for name, setting in row.settings.items() if name not in bounds}
    for key, value in record.keys.items():
        if value is None or key in record.config or key in source.ignore or key.lower() in _MACHINE_KEYS:
            continue
        if key in contract.dtypes or key in optional:
            settings[key] = Setting(value, record.at)
        elif not (key in source.where or key in spans or key.upper() in (*spans, "M")):
            remedy = "`rename` it to a dtype variable or an optional tensor, pick rows with `where`, or `ignore` it"
            cause = f"the op does not say what the key column `{key}` means, so a row could serve the wrong call"
            fields.note(Position(record.at.file, 0), cause, remedy)
    only = {
        name: _alternatives(name, settings.pop(name), name in optional, fields)
        for name in (*contract.dtypes, *optional)
        if name in settings
    }
    cells = record.keys | {name: setting.value for name, setting in record.config.items()}
    return Rule(Row(settings, row.at, table), bounds, only, {key: cells[key] for key in source.kept & cells.keys()})


def _alternatives(name: str, setting: Setting, is_tensor: bool, fields: Fields) -> list[str | bool]:
    def choice(value: Value) -> str | bool | None:
        if is_tensor:
            return bool(value) if value in (0, 1) else None
        return dtype_named(value.get("dtype") if isinstance(value, dict) else value)

    found = list(map(choice, setting.value if isinstance(setting.value, list) else [setting.value]))
    if None in found or not found:
        remedy = "write true or false" if is_tensor else 'write a dtype or a list of them, as in ["bf16", "fp16"]'
        fields.note(setting.at, f"`{name}` cannot be {show_value(setting.value)}", remedy)
    return [item for item in found if item is not None]
