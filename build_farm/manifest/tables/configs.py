"""Turns an entry's `tables` into configs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from build_farm.manifest import lookups
from build_farm.manifest.fields import Fields
from build_farm.manifest.input_files import read_text
from build_farm.manifest.keys import Section
from build_farm.manifest.tables.csv_table import read_columns
from build_farm.manifest.tables.file_names import File
from build_farm.manifest.tables.json_dialects import MHC_FALLBACK, is_mhc
from build_farm.manifest.tables.json_table import read_buckets
from build_farm.manifest.tables.sources import MAX_BYTES, Record, Source
from build_farm.model.errors import ManifestError, Position, did_you_mean, listing
from build_farm.model.manifest import Row, Setting
from build_farm.model.targets import Target, target_name
from build_farm.model.targets.products import backends_of
from build_farm.model.values import Config, Value, value_key

MAX_ROWS = 250_000


class Tuned(NamedTuple):
    source: Source
    record: Record
    # The record's config, after `rename` and `ignore`.
    row: Row
    # The values under `ignore` that an op's expressions read.
    host_values: Config


def read_tables(keys: Section, on: Sequence[Target], fields: Fields, needed: Collection[str] = ()) -> list[Tuned]:
    """The rows that can be chosen on one of the targets. The `needed` keys are read even if they are under `ignore`."""
    before, sources, targets = len(fields.problems), keys["tables"], [target.name for target in on]
    records: list[tuple[Source, Record]] = []
    for source in sources:
        records += ((source, record) for record in _records(source, on, needed, fields))
        if not fields.is_within(len(records), MAX_ROWS, "`tables`", "rows", keys.position("tables")):
            return []
    # A variant takes its config from the first row that gives it, so the order of `tables` must not count.
    records.sort(key=lambda pair: pair[1].row.file)
    tuned = []
    for source, record in (pair for pair in records if any(map(pair[1].row.serves, targets))):
        if record.unreachable:
            fields.warnings.append(record.unreachable)
            continue
        cells = record.keys | {name: setting.value for name, setting in record.config.items()}
        host_values = {name: cells[name] for name in needed if name in source.ignore and name in cells}
        tuned.append(Tuned(source, record, _row(record, source, fields), host_values))

    missing = [target for target in targets if not any(item.record.row.serves(target) for item in tuned)]
    if missing and len(fields.problems) == before and "tables" not in keys.invalid:
        present = {file.target for source in sources for file in source.files} | {r.row.target for _, r in records}
        others, at = sorted(filter(None, present.difference(missing))), keys.position("tables")
        cause = f"no table of `{keys['name']}` has a row for {listing(missing)}"
        cause += " that passes `where`" if any(source.where for source in sources) else ""
        cause += f"; there are tables for {listing(others)}" if others else ""
        if keys.get("configs"):
            cause += ". Only `configs` are built there"
            fields.warn("not-covered", at, cause, "add a table, or narrow `targets`", target=listing(missing))
        else:
            fields.error(
                "not-covered", at, cause, "add a table or `configs`, or narrow `targets`", target=listing(missing)
            )
    return tuned


def _records(source: Source, on: Sequence[Target], needed: Collection[str], fields: Fields) -> list[Record]:
    files, records = dict.fromkeys(source.files), list[Record]()
    # A CSV file is read whatever its name says, since a column may give the architecture.
    chosen = {file: targets for file in files if (targets := _targets_of(file, source, on)) or not file.is_json}
    _warn_of_unknown_devices([file for file in files if file not in chosen], source, on, fields)
    for file, targets in chosen.items():
        try:
            text = read_text(file.path, MAX_BYTES)
            records += (
                read_buckets(text, file, targets, source, fields)
                if file.is_json
                else read_columns(text, file, source, needed, fields)
            )
        except ManifestError as error:
            fields.problems.extend(error.problems)
    known = {name for r in records for names in (r.keys, r.config, r.labels, r.row.shape) for name in names}
    known.update("BMNK" if any(file.is_json for file in chosen) else ())
    # `rename` may name a key of a file that was skipped.
    for key, named in (("where", source.where), ("rename", source.rename if len(chosen) == len(files) else {})):
        for name in named.keys() - known if records else ():
            cause = f"`{key}` names `{name}`, which no table has"
            fields.error("unknown-key", named[name].at, cause, did_you_mean(name, known), name=name)
    for name, item in source.where.items():
        wanted = [target_name(str(value)) for value in item.value] if name.lower() in ("gfx", "arch") else item.value
        records = [record for record in records if _passes(record, name, wanted)]
    return records


def _targets_of(file: File, source: Source, on: Sequence[Target]) -> list[str | None]:
    """The targets on which the host would open a JSON file. None stands for all."""
    if file.target is None and file.device is None:
        return [None]
    has_fallback = file.target == MHC_FALLBACK and is_mhc(file) and source.dialect in ("", "aiter-mhc")

    def opens(target: Target) -> bool:
        if file.target == target.name.removesuffix("-strict") or file.target == target.name:
            return True
        own_file = file.path.parent / file.path.name.replace(MHC_FALLBACK, target.name)
        return file.is_named_for(target) or (has_fallback and not lookups.is_file(own_file))

    return [target.name for target in on if opens(target)]


def _warn_of_unknown_devices(skipped: Sequence[File], source: Source, on: Sequence[Target], fields: Fields) -> None:
    """Warn once of each GPU whose architecture is unknown, unless its vendor or `where` rules it out."""
    backends, wanted = {target.backend for target in on}, source.where.get("device_name")
    for device, file in {file.device: file for file in reversed(skipped) if file.target is None}.items():
        if backends & backends_of(device or "") and (wanted is None or device in wanted.value):
            cause = f"the tables for `{device}` are not built: its architecture is unknown"
            remedy = "set a target's `device_name` to it under `define_targets`, or pick others with `where`"
            fields.warn("unused", Position(str(file.path), 0), cause, remedy, name=device)


def _passes(record: Record, name: str, wanted: Sequence[Value]) -> bool:
    """Apply one condition of `where`. A row without that key passes, as a default table serves every N and K."""
    sizes = record.row.m if name == "M" else record.row.shape.get(name)
    if name in record.keys:
        return record.keys[name] in wanted
    if sizes is not None:
        return any(value in sizes for value in wanted)
    if name in record.config:
        return record.config[name].value in wanted
    if name == "bucket" and record.row.bucket:
        return any(f"/{part}/" in f"/{record.row.bucket}/" for part in wanted)
    # A list stands for itself too, as in `block_shape: [128, 128]`.
    return name not in record.labels or record.labels[name] in wanted or record.labels[name] == wanted


def _row(record: Record, source: Source, fields: Fields) -> Row:
    settings: dict[str, Setting] = {}
    for key, setting in record.config.items():
        if key in source.ignore:
            continue
        name = (source.rename[key].value if key in source.rename else None) or key
        if name in settings:
            cause = f"after `rename`, two keys of {record.row.file} are `{name}`"
            at = next(new.at for new in source.rename.values() if new.value == name)
            fields.error("duplicate", at, cause, "list one of them under `ignore`", name=name)
        settings[name] = setting
    return Row(settings, record.at, record.row)


def check_duplicates(tuned: Sequence[Tuned], fields: Fields) -> None:
    """Warn of rows with equal keys and different configs. Both are built, since hosts differ in which they take."""
    first: dict[tuple[str, str], tuple[Row, str]] = {}
    for _, record, row, _ in tuned:
        if record.lookup_key is not None:
            config = value_key({name: setting.value for name, setting in row.settings.items()})
            other, other_config = first.setdefault((record.row.file, record.lookup_key), (row, config))
            if other.at != row.at and other_config != config:
                cause = f"this row has the keys of line {other.at.line}, so one of the two can never be chosen"
                fields.warn("duplicate", row.at, cause, "keep the faster one", first=other.at)
