"""An entry's `tables` key, the files that it names, and their rows."""

from dataclasses import dataclass, field
from itertools import chain

from build_farm.manifest.fields import Fields, Mapping, Node, items_of
from build_farm.manifest.input_files import find_files, portable_path
from build_farm.manifest.keys import ROW, SCALAR, TEXT, Key, Section, Type, integer, list_of, mapping_of, section_schema
from build_farm.manifest.tables.csv_dialects import CSV_DIALECTS
from build_farm.manifest.tables.file_names import File
from build_farm.manifest.tables.json_dialects import JSON_DIALECTS
from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import Setting, TableRow
from build_farm.model.values import Value

MAX_BYTES = 64 * 2**20
_MAX_WANTED = 10_000
_SUFFIXES = (".json", ".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DIALECTS = (*JSON_DIALECTS, *CSV_DIALECTS)


@dataclass(frozen=True)
class Source:
    """An item of `tables`. Its settings name keys as the files do, before `rename`."""

    files: tuple[File, ...]
    rename: dict[str, Setting] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
    # Each value is a list of alternatives.
    where: dict[str, Setting] = field(default_factory=dict)
    # Empty for the dialect's own.
    bounds: tuple[int, ...] = ()
    # Empty to detect each file's.
    dialect: str = ""


@dataclass(frozen=True)
class Record:
    """A row as its file has it."""

    row: TableRow
    at: Position
    config: dict[str, Setting]
    # A CSV row's cells, and the exact sizes in the file's name.
    keys: dict[str, Value]
    # What only `where` asks about: the bucket's name, and the parts of the file's name that are not sizes.
    labels: dict[str, Value]
    # Why the host never chooses it.
    unreachable: Problem | None = None
    # The same for the rows of a file that the host looks up by the same keys.
    lookup_key: str | None = None


def _files(fields: Fields, node: Node, what: str) -> tuple[File, ...]:
    pattern, folder = fields.text(node, "a table's path"), fields.folder
    if not pattern:
        fields.error("empty", node.at, f"{what} names no file here", "give a file, a folder or a glob", name="tables")
        return ()
    names = find_files(pattern, node.at, _SUFFIXES, fields, descend=True)
    if names and pattern.lower().endswith(_WORKBOOKS):
        fields.error("unsupported", node.at, f"`{pattern}` is a workbook", "save the sheet as CSV", path=pattern)
        return ()
    return tuple(File(folder / name, name) for name in sorted({portable_path(name, folder) for name in names}))


def _dialect(fields: Fields, node: Node, what: str) -> str:
    if (name := fields.text(node, what)) and name not in _DIALECTS:
        fields.unknown(node.at, "dialect", name, _DIALECTS)
    return name


def _wanted(fields: Fields, node: Node, what: str) -> list[Value]:
    items = items_of(node) or [node]
    return list(map(fields.value, items)) if fields.is_within(len(items), _MAX_WANTED, what, "values", node.at) else []


_PATHS = list_of(Type(TEXT.schema, _files), allow_empty=False)
_WANTED = mapping_of(Type({}, _wanted))
_KEYS = {
    "files": Key("Files, folders or globs, relative to the manifest.", _PATHS, required=True),
    "rename": Key("Maps a table's key to a parameter or compiler option.", mapping_of(TEXT)),
    "ignore": Key("Keys that only the host reads.", list_of(SCALAR._replace(read=Fields.text))),
    "where": Key("Keeps the rows that have this value, or one in this list.", _WANTED._replace(schema=ROW.schema)),
    "bounds": Key("The bounds of M that the host looks at.", list_of(integer(1), allow_empty=False)),
    "dialect": Key("How the host reads the files. Default: detected.", Type({"enum": list(_DIALECTS)}, _dialect, str)),
}


def _source(fields: Fields, node: Node, what: str) -> Source:
    if not isinstance(node, Mapping):
        return Source(_files(fields, node, what))
    keys = Section(_KEYS, fields, node, what)
    for old, new in keys["rename"].items():
        if not new.value:
            fields.invalid(new.at, f"`rename` gives `{old}` no name", "name a parameter, or use `ignore`", name=old)
    files, bounds = tuple(chain.from_iterable(keys["files"])), tuple(sorted(set(keys["bounds"])))
    return Source(files, keys["rename"], frozenset(keys["ignore"]), keys["where"], bounds, keys["dialect"])


TABLES = Key(
    "Tuned tables, in JSON or CSV.",
    list_of(Type({"if": ROW.schema, "then": section_schema(_KEYS), "else": TEXT.schema}, _source), allow_empty=False),
)
