"""From an entry's `tables` to its configs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from build_farm.manifest.document import Node, read_text
from build_farm.manifest.fields import Fields
from build_farm.manifest.tables.csv_table import read_columns
from build_farm.manifest.tables.json_table import read_buckets
from build_farm.manifest.tables.sources import MAX_BYTES, File, Record, Source, read_source
from build_farm.model.errors import ManifestError, Position, did_you_mean, listing
from build_farm.model.manifest import KernelEntry, Row, Setting
from build_farm.model.targets import target_name
from build_farm.model.values import Value, value_key


class Tuned(NamedTuple):
    source: Source
    record: Record
    # The record's config, after `rename` and `ignore`.
    row: Row


def with_tables(entry: KernelEntry, node: Node, folder: Path, fields: Fields, *, listed: bool) -> KernelEntry:
    """The entry with its tables' rows among its configs. `listed` says that it has `configs` of its own."""
    live = read_tables(node, entry.name, [target.name for target in entry.targets], folder, fields, listed=listed)
    _check_rivals(live, fields)
    rows = tuple(tuned.row for tuned in live)
    _check_overlap(entry, rows, fields)
    return msgspec.structs.replace(entry, configs=(entry.configs if listed else ()) + rows)


def read_tables(
    node: Node,
    owner: str,
    targets: Sequence[str],
    folder: Path,
    fields: Fields,
    *,
    listed: bool = False,
    read: Collection[str] = (),
) -> list[Tuned]:
    """The rows that can be chosen on one of `targets`. The keys in `read` are kept, even if they are under `ignore`."""
    before = len(fields.problems)
    sources = [read_source(item, folder, fields) for item in fields.several(node)]
    sources = [replace(source, kept=source.ignore.intersection(read)) for source in sources]
    if not sources:
        fields.note(node.at, "`tables` is empty", "fill it or remove it")
    found = [(source, record) for source in sources for record in _records(source, targets, fields)]
    # The first row to give a variant lends it its config, so the order of `tables` must not count.
    found.sort(key=lambda pair: pair[1].row.file)
    wanted = [(source, record) for source, record in found if any(map(record.row.serves, targets))]
    for _, record in wanted:
        if record.dead:
            fields.warnings.append(record.dead)
    live = [Tuned(source, record, _row(record, source, fields)) for source, record in wanted if not record.dead]

    bare = [target for target in targets if not any(record.row.serves(target) for _, record, _ in live)]
    if bare and len(fields.problems) == before:
        others = {file.target for source in sources for file in source.files} | {r.row.target for _, r in found}
        rest = sorted(filter(None, others.difference(bare)))
        cause = f"no table of `{owner}` has a row for {listing(bare)}"
        cause += " that passes `where`" if any(source.where for source in sources) else ""
        cause += f"; there are tables for {listing(rest)}" if rest else ""
        if listed:
            fields.warn(node.at, f"{cause}. Only `configs` are built there", "add a table, or narrow `targets`")
        else:
            fields.note(node.at, cause, "add a table or `configs`, or narrow the entry's `targets`")
    return live


def _records(source: Source, targets: Sequence[str], fields: Fields) -> list[Record]:
    # A CSV's name does not settle its arch, since a column may.
    files = [file for file in dict.fromkeys(source.files) if not file.is_json or file.target in (None, *targets)]
    records = [record for file in files for record in _read(file, source, fields)]
    known = {name for record in records for name in (*record.keys, *record.config)}
    known.update("BMNK" if any(file.is_json for file in files) else ())
    for name in source.where.keys() - known if records else ():
        fields.note(source.where[name].at, f"`where` asks for `{name}`, which no table has", did_you_mean(name, known))
    if len(files) == len(set(source.files)):
        for name in source.rename.keys() - known if records else ():
            cause = f"`rename` names `{name}`, which no table has"
            fields.note(source.rename[name].at, cause, did_you_mean(name, known))
    return [r for r in records if all(_passes(r, name, item.value) for name, item in source.where.items())]


def _read(file: File, source: Source, fields: Fields) -> list[Record]:
    try:
        return (read_buckets if file.is_json else read_columns)(read_text(file.path, MAX_BYTES), file, source, fields)
    except ManifestError as error:
        fields.problems.extend(error.problems)
        return []


def _passes(record: Record, name: str, wanted: Sequence[Value]) -> bool:
    """A row that says nothing of `name` passes, as a default table serves every N and K."""
    values = {key: setting.value for key, setting in record.config.items()} | record.keys
    if name.lower() in ("gfx", "arch"):
        wanted = [target_name(str(value)) for value in wanted]
    if name in values:
        return values[name] in wanted
    span = record.row.span
    return name != "M" or span is None or any(type(value) is int and value in span for value in wanted)


def _row(record: Record, source: Source, fields: Fields) -> Row:
    settings: dict[str, Setting] = {}
    for key, setting in record.config.items():
        if key in source.ignore:
            continue
        name = (source.rename[key].value if key in source.rename else None) or key
        if name in settings:
            cause = f"after `rename`, two keys of {record.row.file} are `{name}`"
            at = next(new.at for new in source.rename.values() if new.value == name)
            fields.note(at, cause, "list one of them under `ignore`")
        settings[name] = setting
    return Row(settings, record.at, record.row)


def _check_rivals(live: Sequence[Tuned], fields: Fields) -> None:
    """Hosts differ in which of two rows for one shape they take, so both are built."""
    first: dict[tuple[str, int], Row] = {}
    for _, record, row in live:
        if record.rivals is not None:
            rival = first.setdefault((record.row.file, record.rivals), row)
            if rival.at != row.at and _config_key(rival) != _config_key(row):
                cause = f"this row has the keys of line {rival.at.line}, so one of the two can never be chosen"
                fields.warn(row.at, cause, "keep the faster one")


def _config_key(row: Row) -> str:
    return value_key({name: setting.value for name, setting in row.settings.items()})


def _check_overlap(entry: KernelEntry, rows: Sequence[Row], fields: Fields) -> None:
    def given() -> Iterator[tuple[str, str, Position]]:
        for signature in entry.signatures:
            yield from ((key, "signature", s.at) for key, s in signature.settings.items() if s.value != "constexpr")
        yield from ((key, "matrix", values[0].at) for key, values in entry.matrix.items())

    for key, place, at in given():
        if row := next((row for row in rows if key in row.settings), None):
            bucket = f" ({row.table.bucket})" if row.table and row.table.bucket else ""
            cause = f"`{key}` is set in both `{place}` and the table {row.settings[key].at}{bucket}"
            fields.note(at, cause, "remove it here, or list the table's key under `ignore`")
