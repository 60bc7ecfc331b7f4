"""A `kernel:` entry: a kernel with the types and configs to build it for."""

import itertools

from build_farm.manifest.entries.common import (
    COMMON_KEYS,
    CONFIG,
    COVERAGE_KEYS,
    FALLBACKS,
    RULES,
    Common,
    Kind,
    place_key,
)
from build_farm.manifest.entries.winners import KERNEL_WINNERS, pin_of
from build_farm.manifest.fields import Fields, Node, alternatives
from build_farm.manifest.keys import Key, Section, Type, list_of, mapping_of
from build_farm.manifest.tables.configs import check_duplicates, read_tables
from build_farm.manifest.tables.sources import TABLES
from build_farm.model.manifest import KernelEntry, Row, Setting

_TYPES = ["*bf16:16", "*fp16:16", "*fp32:16", "*i32:16", "*bf16:16:small", "i32", "i32:16", "i64", "fp32", "u1"]


def _matrix(fields: Fields, node: Node, what: str) -> dict[str, tuple[Setting, ...]]:
    mapping, matrix = fields.mapping(node, what), {}
    for key, at in mapping.keys.items():
        values = list(map(fields.value, alternatives(mapping.items[key])))
        if not values:
            cause = f"`{key}` has no values, so the entry yields nothing"
            fields.error("empty", at, cause, "list at least one", name=key)
        matrix[key] = tuple(Setting(value, at) for value in values or [None])
    return matrix


# The keys that list an entry's configs, here and in a `source` entry.
CONFIG_KEYS = {
    "configs": Key("Constexprs and compiler options, side by side.", list_of(CONFIG, allow_empty=False)),
    "matrix": Key(
        "A list of values for each name. Their product multiplies `configs`.", Type(CONFIG.schema, _matrix, dict)
    ),
    "exclude": Key("Rules. A variant is left out if it matches every key of one.", RULES),
    "tables": TABLES,
    "fallbacks": FALLBACKS,
}
_KEYS = COMMON_KEYS | {
    "kernel": place_key("A kernel whose variants are listed here"),
    "signature": Key(
        "The type of each run-time argument. A list of signatures builds each.",
        list_of(Type(mapping_of(Type({"examples": _TYPES})).schema, Fields.row)),
    ),
    **CONFIG_KEYS,
    "winners": KERNEL_WINNERS,
    **COVERAGE_KEYS,
}


def read_configs(keys: Section, common: Common, fields: Fields) -> tuple[Row, ...]:
    """Return the rows of `configs` and `tables`, or one empty row if the entry has neither."""
    if "tables" not in keys.nodes:
        return keys["configs"] or (Row({}, keys.at),)
    tuned = read_tables(keys, common["targets"], fields)
    check_duplicates(tuned, fields)
    return (*keys["configs"], *(item.row for item in tuned))


def _read(keys: Section, common: Common, fields: Fields) -> list[KernelEntry]:
    entry = KernelEntry(
        **common,
        signatures=keys["signature"] or (Row({}, keys.at),),
        configs=read_configs(keys, common, fields),
        matrix=keys["matrix"],
        excludes=keys["exclude"],
        winners=tuple(map(pin_of, keys["winners"])),
        fallbacks=keys["fallbacks"],
    )
    check_overlap(entry, fields)
    return [entry] if entry.kernel and entry.configs else []


def check_overlap(entry: KernelEntry, fields: Fields) -> None:
    """Report each name that is set in two places, since it would silently lose one of its values."""
    places = {
        "tables": {key: s for row in reversed(entry.configs) if row.table for key, s in row.settings.items()},
        "signature": {key: s for row in entry.signatures for key, s in row.settings.items() if s.value != "constexpr"},
        "configs": {key: s for row in entry.configs if not row.table for key, s in row.settings.items()},
        "matrix": {key: values[0] for key, values in entry.matrix.items()},
    }
    for first, second in set(itertools.combinations(places, 2)) - {("tables", "configs")}:
        for key in places[first].keys() & places[second].keys():
            cause = f"`{key}` is set in both `{first}` ({places[first][key].at}) and `{second}`"
            remedy = "remove it here, or list it under `ignore`" if first == "tables" else "keep one of the two"
            fields.error("duplicate", places[second][key].at, cause, remedy, name=key)


KIND = Kind("kernel", _KEYS, _read)
