"""Reads a table's rows for an op: each with the shapes, dtypes and optional tensors that it is for."""

from collections.abc import Sequence

from build_farm.manifest.fields import Fields
from build_farm.manifest.op_contract import dtype_named
from build_farm.manifest.tables.configs import Tuned
from build_farm.model.errors import Position, did_you_mean
from build_farm.model.manifest import OpRow, Setting
from build_farm.model.ops import Contract
from build_farm.model.shapes import ENDLESS, Values
from build_farm.model.values import Value, show_value

# Key columns that say where a row was tuned, and not what for.
_MACHINE_KEYS = ("gfx", "arch", "cu_num")


def op_row(tuned: Tuned, contract: Contract, fields: Fields, kernels: Sequence[str]) -> OpRow:
    """`kernels` are the names of the op's `kernels`, or one empty name. A row that names none takes the first."""
    source, record, row, host_values = tuned
    table, sizes = record.row, contract.covers[0]
    optional = [name for name, tensor in contract.tensors.items() if tensor.optional]
    spans = {key: _ends(values) for key, values in table.shape.items()}
    if table.m is not None:
        first, last = _ends(table.m)
        # A table's first bucket serves an empty batch too, and its only bucket puts no bound on M.
        span = 0 if table.bucket and first == 1 else first, last
        if span != (0, None):
            spans["M"] = span

    bounds = {}
    for key, span in spans.items():
        name = source.rename[key].value if key in source.rename else key
        if name in sizes:
            bounds[name] = span
        elif key not in source.ignore and key not in source.where:
            cause = f"{table.label} is for certain values of `{key}`, which is not a size of the op"
            remedy = did_you_mean(key, sizes, "`rename` it to one of `shapes`, or pick one value with `where`")
            fields.error("unknown-key", record.at, cause, remedy, name=key)

    settings = {name: setting for name, setting in row.settings.items() if name not in bounds}
    for key, value in record.keys.items():
        if value is None or key in record.config or key in source.ignore or key.lower() in _MACHINE_KEYS:
            continue
        if key in contract.dtypes or key in optional:
            settings[key] = Setting(value, record.at)
        elif not (key in source.where or key in spans or key.upper() in (*spans, "M")):
            remedy = "`rename` it to a dtype variable or an optional tensor, pick rows with `where`, or `ignore` it"
            cause = f"the op does not say what the key column `{key}` means, so a row could serve the wrong call"
            fields.error("unknown-key", Position(record.at.file, 0), cause, remedy, name=key)
    only = {
        name: _alternatives(name, settings.pop(name), name in optional, fields)
        for name in (*contract.dtypes, *optional)
        if name in settings
    }
    chosen = settings.pop("kernel", None) if kernels[0] else None
    kernel = str(chosen.value) if chosen else kernels[0]
    if kernel not in kernels:
        fields.unknown(row.at, "kernel", kernel, kernels)
    return OpRow(settings, row.at, table, bounds, only, host_values, kernel)


def _ends(values: Values) -> tuple[int, int | None]:
    ((start, stop, _),) = values.ranges
    return start, None if stop == ENDLESS else stop - 1


def _alternatives(name: str, setting: Setting, is_tensor: bool, fields: Fields) -> list[str | bool]:
    def choice(value: Value) -> str | bool | None:
        if is_tensor:
            return bool(value) if value in (0, 1) else None
        return dtype_named(value.get("dtype") if isinstance(value, dict) else value)

    choices = list(map(choice, setting.value if isinstance(setting.value, list) else [setting.value]))
    if None in choices or not choices:
        remedy = "write true or false" if is_tensor else 'write a dtype or a list of them, as in ["bf16", "fp16"]'
        fields.invalid(setting.at, f"`{name}` cannot be {show_value(setting.value)}", remedy, name=name)
    return [item for item in choices if item is not None]
