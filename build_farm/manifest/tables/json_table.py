"""A JSON table: buckets, each with a config."""

import re
from collections.abc import Sequence

from build_farm.manifest.fields import Fields, Mapping, Scalar, check_limit, fatal
from build_farm.manifest.tables.file_names import File
from build_farm.manifest.tables.json_dialects import JSON_DIALECTS, Bucket, Table, detect_dialect
from build_farm.manifest.tables.json_document import parse_json
from build_farm.manifest.tables.sources import Record, Source
from build_farm.model.errors import Position, Problem, listing
from build_farm.model.manifest import Setting, TableRow, span
from build_farm.model.values import Value

MAX_BUCKETS = 10_000


def read_buckets(text: str, file: File, targets: Sequence[str | None], source: Source, fields: Fields) -> list[Record]:
    """Read the buckets for each of the targets, in the order of M. Raises ManifestError."""
    table = Table(_root(text, file, fields), file, source.bounds)
    dialect = source.dialect if source.dialect in JSON_DIALECTS else detect_dialect(table)
    if dialect is None:
        cause = f"unsupported table layout, with the keys {listing(table.root.items, 4)}"
        remedy = f"leave the file out of `tables`, or set `dialect` to one of: {listing(JSON_DIALECTS)}"
        raise fatal("unsupported", Position(str(file.path), 1), cause, remedy, path=file.path)

    records, named = [], {name: span(size, size) for name, size in file.sizes.items()}
    for target in targets:
        for bucket in JSON_DIALECTS[dialect](table._replace(target=target)):
            name, at = "/".join(bucket.path), bucket.at
            if not isinstance(bucket.config, Mapping):
                fields.invalid(at, f"the bucket {name} is not a config", 'write an object: {"BLOCK_M": 16}', name=name)
                continue
            settings = _settings(name, bucket.config, source, fields)
            sizes = {size: values for size, values in bucket.sizes.items() if size != "M"}
            row = TableRow(file.name, name, at.line, target, named | sizes, bucket.sizes.get("M"))
            exact: dict[str, Value] = {size: n for size, n in file.sizes.items() if size not in sizes}
            records.append(Record(row, at, settings, exact, file.labels | {"bucket": name}, _unreachable(name, bucket)))
    return sorted(records, key=lambda record: (record.row.least_m, record.row.bucket))


def _root(text: str, file: File, fields: Fields) -> Mapping:
    """Parse the file, and drop its comments. Raises ManifestError."""
    tree = parse_json(text, str(file.path), fields)
    root = tree if isinstance(tree, Mapping) else Mapping(tree.at)
    root.items = {key: node for key, node in root.items.items() if not key.startswith(("_", "$"))}
    if not any(isinstance(node, Mapping) for node in root.items.values()):
        raise fatal("empty", root.at, "has no buckets", 'write {"M_LEQ_16": {...}, "any": {...}}')
    check_limit(_count_objects(root), MAX_BUCKETS, "buckets", root.at)
    return root


def _count_objects(mapping: Mapping) -> int:
    return sum(1 + _count_objects(node) for node in mapping.items.values() if isinstance(node, Mapping))


def _settings(bucket: str, config: Mapping, source: Source, fields: Fields) -> dict[str, Setting]:
    for key, node in config.items.items():
        text = node.value if isinstance(node, Scalar) and key not in source.ignore else None
        if isinstance(text, str) and re.fullmatch(r"-?\d+(\.\d+)?", text):
            cause = f'{bucket}: `{key}` is the text "{text}", and not a number'
            fields.warn("type-mismatch", node.at, cause, "remove the quotes", name=key, expected="number")
    return fields.row(config, bucket).settings


def _unreachable(name: str, bucket: Bucket) -> Problem | None:
    if bucket.unreachable is None:
        return None
    why, remedy = bucket.unreachable
    return Problem.of("unused", bucket.at, f"{name} can never be chosen, and is not built: {why}", remedy, name=name)
