"""A CSV table: one row for each tuned shape, in columns of keys, config and measurements."""

import re
from collections.abc import Collection

from build_farm.manifest.fields import Fields, Scalar
from build_farm.manifest.tables.csv_cells import read_column, read_sheet
from build_farm.manifest.tables.sources import File, Record, Source
from build_farm.model.manifest import Setting, TableRow, span
from build_farm.model.targets import is_architecture, target_name
from build_farm.model.values import value_key

_ARCH = re.compile(r"gfx|arch", re.IGNORECASE)
_SIZE = re.compile(r"(?i:[bmnk])|token|model_dim|inter_dim|expert|topk")
# In lower case only: BIAS or OUT_DTYPE is a constexpr.
_KEY = re.compile(r"(?i:cu_num)|(q_|in|out)?dtype(_\w+)?|act_type|q_type|use_g1u1|doweight_stage1|bias|scaleAB")
_MEASUREMENT = re.compile(r"(us|ms|tflops|bw|err|err_?ratio)\d?|time(_[mun]s)?|Unnamed: 0|", re.IGNORECASE)


def read_columns(text: str, file: File, source: Source, needed: Collection[str], fields: Fields) -> list[Record]:
    """Read the rows, with the `needed` columns even if they are under `ignore`. Raises ManifestError."""
    sheet = read_sheet(text, str(file.path), fields)
    names = sheet.header.cells
    arch = next(filter(_ARCH.fullmatch, names), None)
    keys = [name for name in names if name == arch or _SIZE.fullmatch(name) or _KEY.fullmatch(name)]
    config = [
        name
        for name in names
        if name in source.rename or not (name in keys or name in source.ignore or _MEASUREMENT.fullmatch(name))
    ]
    columns = {
        name: read_column(
            name, [Scalar(cells[n], None, at) for at, cells in sheet.rows if cells[n]], sheet.delimiter, fields
        )
        for n, name in enumerate(names)
        if name in keys or name in config or name in source.where or (name in source.ignore and name in needed)
    }

    records, is_by_shape = [], any(map(_SIZE.fullmatch, keys))
    for at, _ in sheet.rows:
        values = {name: column[at.line] for name, column in columns.items() if at.line in column}
        target = target_name(str(values.get(arch, ""))) if arch else file.target
        if arch and not is_architecture(target or ""):
            cause = f"invalid architecture `{values[arch]}` under `{arch}`" if target else f"`{arch}` is empty"
            fields.invalid(at, cause, "write one such as gfx942 in every row, or delete the row", name=arch)
            continue
        shape = file.shape
        for name in filter(_SIZE.fullmatch, values):
            if type(values[name]) is int:
                shape[name.upper() if len(name) == 1 else name] = values[name]
            else:
                fields.invalid(at, f"invalid size `{values[name]}` under `{name}`", "write a whole number", name=name)
        m = shape.pop("M", None)
        row = TableRow(file.name, "", at.line, target, shape, None if m is None else span(m, m))
        settings = {name: Setting(values[name], at) for name in config if name in values}
        # An empty cell is null to `where`, so that it does not pass for every value.
        asked = file.shape | dict.fromkeys(columns) | values | ({arch: target} if arch else {})
        lookup_key = value_key([asked[key] for key in keys]) if is_by_shape else None
        records.append(Record(row, at, settings, asked, lookup_key=lookup_key))
    return records
