"""A CSV table: one row for each tuned shape, in columns of keys, config and measurements."""

from collections.abc import Collection
from functools import cache

from build_farm.manifest.fields import Fields, Scalar
from build_farm.manifest.tables.csv_cells import read_column, read_sheet
from build_farm.manifest.tables.csv_dialects import CSV_DIALECTS, detect_dialect
from build_farm.manifest.tables.file_names import File
from build_farm.manifest.tables.sources import Record, Source
from build_farm.model.manifest import Setting, TableRow, span
from build_farm.model.shapes import ENDLESS
from build_farm.model.targets import is_architecture, target_name
from build_farm.model.values import Value, value_key


def read_columns(text: str, file: File, source: Source, needed: Collection[str], fields: Fields) -> list[Record]:
    """Read the rows, with the `needed` columns even if they are under `ignore`. Raises ManifestError."""
    sheet = read_sheet(text, str(file.path), fields)
    names, rows = sheet.header.cells, sheet.rows
    dialect = CSV_DIALECTS[source.dialect if source.dialect in CSV_DIALECTS else detect_dialect(names)]
    if dialect.skips and dialect.skips[0] in names:
        tag = names.index(dialect.skips[0])
        rows = [row for row in rows if row.cells[tag] != dialect.skips[1]]
    arch = next((name for name in names if name.lower() in ("gfx", "arch")), None)
    keys = [name for name in names if name == arch or dialect.is_key(name)]
    sizes = list(filter(dialect.is_size, keys))
    config = [
        name
        for name in names
        if name in source.rename or not (name in keys or name in source.ignore or dialect.is_measurement(name))
    ]
    columns = {
        name: read_column(name, [Scalar(cells[n], None, at) for at, cells in rows if cells[n]], sheet.delimiter, fields)
        for n, name in enumerate(names)
        if name in keys or name in config or name in source.where or (name in source.ignore and name in needed)
    }

    records, exactly = [], cache(lambda size: span(size, size))
    for at, _ in rows:
        values = {name: column[at.line] for name, column in columns.items() if at.line in column}
        target = target_name(str(values.get(arch, ""))) if arch else file.target
        target = target or next((name for count, name in dialect.architectures if count == values.get("cu_num")), None)
        if arch and not is_architecture(target or ""):
            cause = f"invalid architecture `{values[arch]}` under `{arch}`" if target else f"`{arch}` is empty"
            fields.invalid(at, cause, "write one such as gfx942 in every row, or delete the row", name=arch)
            continue
        shape = {name: exactly(size) for name, size in file.sizes.items()}
        for name in (name for name in sizes if name in values):
            if _is_size(values[name]):
                shape[name.upper() if len(name) == 1 else name] = exactly(values[name])
            else:
                fields.invalid(at, f"invalid size `{values[name]}` under `{name}`", "write a whole number", name=name)
        m = shape.pop("M", None)
        settings = {name: Setting(values[name], at) for name in config if name in values}
        # An empty cell is null to `where`, so that it does not pass for every value.
        asked = file.sizes | dict.fromkeys(columns) | values | ({arch: target} if arch else {})
        lookup_key = value_key([target, *(asked[key] for key in keys)]) if sizes else None
        row = TableRow(file.name, "", at.line, target, shape, m)
        records.append(Record(row, at, settings, asked, file.labels, lookup_key=lookup_key))
    return records


def _is_size(value: Value) -> bool:
    return type(value) is int and abs(value) < ENDLESS
