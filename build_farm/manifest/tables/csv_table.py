"""A CSV table: one row for each tuned shape, in columns of keys, config and measurements."""

import re
from dataclasses import replace

from build_farm.manifest.document import Scalar
from build_farm.manifest.fields import Fields
from build_farm.manifest.tables.csv_cells import read_column, read_sheet
from build_farm.manifest.tables.sources import File, Record, Source
from build_farm.model.manifest import Setting
from build_farm.model.tables import Span, TableRow
from build_farm.model.targets import is_architecture, target_name
from build_farm.model.values import value_key

_ARCH = re.compile(r"gfx|arch", re.IGNORECASE)
_SIZE = re.compile(r"(?i:[bmnk])|token|model_dim|inter_dim|expert|topk")
# In lower case only: BIAS or OUT_DTYPE is a constexpr.
_KEY = re.compile(r"(?i:cu_num)|(q_|in|out)?dtype(_\w+)?|act_type|q_type|use_g1u1|doweight_stage1|bias|scaleAB")
_MEASUREMENT = re.compile(r"(us|ms|tflops|bw|err|err_?ratio)\d?|time(_[mun]s)?|Unnamed: 0|", re.IGNORECASE)


def read_columns(text: str, file: File, source: Source, fields: Fields) -> list[Record]:
    """Raises ManifestError where the text is no table."""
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
        if name in keys or name in config or name in source.where or name in source.kept
    }

    records = []
    for at, _ in sheet.rows:
        values = {name: column[at.line] for name, column in columns.items() if at.line in column}
        target = target_name(str(values.get(arch, ""))) if arch else file.target
        if arch and not is_architecture(target or ""):
            cause = f"`{arch}` is `{values[arch]}`, which is no architecture" if target else f"`{arch}` is empty"
            fields.note(at, cause, "write one such as gfx942 in every row, or delete the row")
            continue
        shape = file.shape
        for name in filter(_SIZE.fullmatch, values):
            if type(values[name]) is int:
                shape[name.upper() if len(name) == 1 else name] = values[name]
            else:
                fields.note(at, f"`{name}` is `{values[name]}`, which is no size", "write a whole number")
        m = shape.pop("M", None)
        row = TableRow(file.name, "", at.line, target, shape, None if m is None else Span(m, m))
        settings = {name: Setting(values[name], at) for name in config if name in values}
        # An empty cell is null to `where`, so that it does not pass for every value.
        asked = file.shape | dict.fromkeys(columns) | values | ({arch: target} if arch else {})
        records.append(Record(row, at, settings, asked))
    return _with_rivals(records, keys) if any(map(_SIZE.fullmatch, keys)) else records


def _with_rivals(records: list[Record], keys: list[str]) -> list[Record]:
    groups: dict[str, int] = {}
    return [
        replace(record, rivals=groups.setdefault(value_key([record.keys[key] for key in keys]), len(groups)))
        for record in records
    ]
