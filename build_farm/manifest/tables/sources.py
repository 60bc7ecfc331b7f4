"""An entry's `tables` key, the files that it names, and what their names say."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from build_farm.manifest.fields import Fields, Mapping, Node, items_of
from build_farm.manifest.input_files import find_files
from build_farm.manifest.keys import ROW, SCALAR, TEXT, Key, Section, Type, integer, list_of, mapping_of, section_schema
from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import Setting, TableRow
from build_farm.model.targets import is_architecture, target_name
from build_farm.model.values import Value

MAX_BYTES = 64 * 2**20
DEFAULT_BOUNDS = (1, *(2**power for power in range(2, 14)))
_SUFFIXES = (".json", ".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ARCH = re.compile(r"(?<![a-z0-9])(gfx\d{1,2}[0-9a-f]{2}|sm_?\d{2,3}a?)(?![a-z0-9])", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    path: Path
    # Relative to the manifest: the folders above that must not matter.
    name: str

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() == ".json"

    @property
    def target(self) -> str | None:
        if match := _ARCH.search(self.path.stem):
            return target_name(match[1])
        return next(filter(is_architecture, map(target_name, reversed(self.name.split("/")[:-1]))), None)

    @property
    def shape(self) -> dict[str, int]:
        return {name: int(size) for name, size in re.findall(r"([A-Za-z][A-Za-z0-9]*)=(\d{1,18})", self.path.stem)}


@dataclass(frozen=True)
class Source:
    """An item of `tables`. Its settings name keys as the files do, before `rename`."""

    files: tuple[File, ...]
    rename: dict[str, Setting] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
    # Each value is a list of alternatives.
    where: dict[str, Setting] = field(default_factory=dict)
    bounds: tuple[int, ...] = DEFAULT_BOUNDS


@dataclass(frozen=True)
class Record:
    """A row as its file has it."""

    row: TableRow
    at: Position
    config: dict[str, Setting]
    # What `where` may ask about besides the config.
    keys: dict[str, Value]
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
    return tuple(File(folder / name, name) for name in sorted({_relative(name, folder) for name in names}))


def _relative(name: str, folder: Path) -> str:
    """An absolute path outside the manifest's folder stays, as its relative form would move with the checkout."""
    path, home = Path(os.path.normpath(name)), os.path.abspath(folder)
    return (path.relative_to(home) if path.is_relative_to(home) else path).as_posix()


_PATHS = list_of(Type(TEXT.schema, _files), allow_empty=False)
_WANTED = mapping_of(Type({}, lambda fields, node, what: list(map(fields.value, items_of(node) or [node]))))
_KEYS = {
    "files": Key("Files, folders or globs, relative to the manifest.", _PATHS, required=True),
    "rename": Key("Maps a table's key to a parameter or compiler option.", mapping_of(TEXT)),
    "ignore": Key("Keys that only the host reads.", list_of(SCALAR._replace(read=Fields.text))),
    "where": Key("Keeps the rows that have this value, or one in this list.", _WANTED._replace(schema=ROW.schema)),
    "bounds": Key("The bounds of M that the host looks at.", list_of(integer(1), allow_empty=False)),
}


def _source(fields: Fields, node: Node, what: str) -> Source:
    if not isinstance(node, Mapping):
        return Source(_files(fields, node, what))
    keys = Section(_KEYS, fields, node, what)
    for old, new in keys["rename"].items():
        if not new.value:
            fields.invalid(new.at, f"`rename` gives `{old}` no name", "name a parameter, or use `ignore`", name=old)
    bounds = tuple(sorted(set(keys["bounds"]))) or DEFAULT_BOUNDS
    return Source(sum(keys["files"], ()), keys["rename"], frozenset(keys["ignore"]), keys["where"], bounds)


TABLES = Key(
    "Tuned tables, in JSON or CSV.",
    list_of(Type({"if": ROW.schema, "then": section_schema(_KEYS), "else": TEXT.schema}, _source), allow_empty=False),
)
