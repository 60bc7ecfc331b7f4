"""A JSON table: buckets of M, each with a config."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from build_farm.manifest.fields import MAX_DEPTH, Fields, Scalar, fatal
from build_farm.manifest.tables.sources import File, Record, Source
from build_farm.model.errors import Position, Problem, did_you_mean, listing
from build_farm.model.manifest import Setting, TableRow, span
from build_farm.model.shapes import Values
from build_farm.model.values import Value

_BUCKET = re.compile(r"M_[LG]EQ_([1-9]\d{0,17})")
_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|[\[\]{}]')


def read_buckets(text: str, file: File, source: Source, fields: Fields) -> list[Record]:
    """Read the buckets, in the order of M. Raises ManifestError."""
    path = str(file.path)
    try:
        table = json.loads(text if text.strip() else "{}")
        places = _places(text, path)
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON: {getattr(error, 'msg', error)}"
        remedy = "check commas, quotes and brackets here; JSON has no comments and no trailing commas"
        raise fatal("syntax", Position(path, getattr(error, "lineno", 0)), cause, remedy) from None
    if not isinstance(table, dict) or not any(isinstance(config, dict) for config in table.values()):
        raise fatal("empty", Position(path, 1), "has no buckets", 'write {"M_LEQ_16": {...}, "any": {...}}')

    for (*outer, name), (*earlier, last) in places.items():
        for at in earlier:
            what = f"`{name}` in {outer[0]}" if outer else f"this {name}"
            cause = f"{what} can never be chosen: line {last.line} replaces it"
            fields.warn("duplicate", at, cause, "keep one of the two", name=name)
    spans, records = _spans(table, source.bounds), []
    for bucket, config in table.items():
        at = places[bucket,][-1]
        if isinstance(config, dict):
            lines = {key: places[bucket, key][-1] for key in config}
            settings = {key: Setting(_value(config[key], lines[key], fields), lines[key]) for key in config}
            for key in (key for key in config if key not in source.ignore):
                if isinstance(config[key], str) and re.fullmatch(r"-?\d+(\.\d+)?", config[key]):
                    cause = f'{bucket}: `{key}` is the text "{config[key]}", and not a number'
                    fields.warn("type-mismatch", lines[key], cause, "remove the quotes", name=key, expected="number")
            row = TableRow(file.name, bucket, at.line, file.target, file.shape, spans.get(bucket))
            unreachable = None if bucket in spans else _why_unreachable(bucket, at, source.bounds)
            records.append(Record(row, at, settings, dict(file.shape), unreachable))
        elif not bucket.startswith(("_", "$")):
            fields.invalid(at, f"the bucket {bucket} is not a config", 'write an object: {"BLOCK_M": 16}', name=bucket)
    return sorted(records, key=lambda record: record.row.least_m)


def _places(text: str, path: str) -> dict[tuple[str, ...], list[Position]]:
    """Find the lines of each bucket, and of each key in one. `json` keeps no lines, and hides repeats."""
    places: dict[tuple[str, ...], list[Position]] = {}
    depth, line, seen, bucket = 0, 1, 0, ""
    inner: dict[str, list[str]] = {}
    for token in _TOKEN.finditer(text):
        line, seen = line + text.count("\n", seen, token.start()), token.start()
        if not token[1]:
            depth += 1 if token[0] in "[{" else -1
            if depth > MAX_DEPTH:
                raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        elif token[2] and depth == 1:
            bucket = json.loads(token[1])
            places.setdefault((bucket,), []).append(Position(path, line))
            for key in inner.pop(bucket, ()):
                places.pop((bucket, key), None)
        elif token[2] and depth == 2:
            inner.setdefault(bucket, []).append(key := json.loads(token[1]))
            places.setdefault((bucket, key), []).append(Position(path, line))
    return places


def _value(value: Any, at: Position, fields: Fields) -> Value:
    if isinstance(value, list):
        return [_value(item, at, fields) for item in value]
    if isinstance(value, dict):
        return {key: _value(item, at, fields) for key, item in value.items()}
    return fields.value(Scalar("", value, at))


def _spans(buckets: Collection[str], bounds: Sequence[int]) -> dict[str, Values]:
    """The values of M that reach each bucket. The host tries M_LEQ rising, then M_GEQ falling, then `any`."""
    spans: dict[str, Values] = {}
    first, last = 1, None
    for bound in bounds:
        if (name := f"M_LEQ_{bound}") in buckets:
            spans[name], first = span(first, bound), bound + 1
    for name, bound in (*((f"M_GEQ_{bound}", bound) for bound in reversed(bounds)), ("any", 1)):
        if name in buckets and (last is None or last >= first):
            spans[name], last = span(max(first, bound), last), bound - 1
    return spans


def _why_unreachable(bucket: str, at: Position, bounds: Sequence[int]) -> Problem:
    match = _BUCKET.fullmatch(bucket)
    if bucket == "any" or (match and int(match[1]) in bounds):
        why, remedy = "the buckets that are tried first take every M", "remove it"
    elif match:
        why = f"the host looks only at the bounds {listing(map(str, bounds), 20)}"
        remedy = "use one of those, or set `bounds` if the host passes its own"
    else:
        names = ["any", *(f"M_{side}_{bound}" for side in ("LEQ", "GEQ") for bound in bounds)]
        why, remedy = "its name is invalid", did_you_mean(bucket, names, "name it M_LEQ_x, M_GEQ_x or any")
    return Problem.of("unused", at, f"{bucket} can never be chosen, and is not built: {why}", remedy, name=bucket)
