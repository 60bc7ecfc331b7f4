"""An entry's `tables` key, the files that it names, and what their names say."""

import glob
import os
import re
from collections.abc import Mapping as Map
from dataclasses import dataclass, field
from pathlib import Path

from build_farm.manifest.document import Mapping, Node
from build_farm.manifest.fields import Fields
from build_farm.model.errors import Position, Problem, did_you_mean
from build_farm.model.manifest import Setting
from build_farm.model.tables import TableRow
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
        if found := _ARCH.search(self.path.stem):
            return target_name(found[1])
        return next(filter(is_architecture, map(target_name, reversed(self.name.split("/")[:-1]))), None)

    @property
    def shape(self) -> dict[str, int]:
        return {name: int(size) for name, size in re.findall(r"([A-Za-z][A-Za-z0-9]*)=(\d{1,18})", self.path.stem)}


@dataclass(frozen=True)
class Source:
    """Files that are read alike. Keys go by the names that the tables give them."""

    files: tuple[File, ...]
    rename: Map[str, Setting] = field(default_factory=dict)
    ignore: frozenset[str] = frozenset()
    # Each value is a list of alternatives.
    where: Map[str, Setting] = field(default_factory=dict)
    bounds: tuple[int, ...] = DEFAULT_BOUNDS
    # Those of `ignore` whose values an op needs.
    kept: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Record:
    """A row as its file has it."""

    row: TableRow
    at: Position
    config: dict[str, Setting]
    # What `where` may ask about besides the config.
    keys: dict[str, Value]
    # Why the host never chooses it.
    dead: Problem | None = None
    # The same for the rows of a file that the host looks up by the same keys.
    rivals: int | None = None


def read_source(node: Node, folder: Path, fields: Fields) -> Source:
    if not isinstance(node, Mapping):
        return Source(_files(node, folder, fields))
    keys = fields.record(node, "`tables`", ("files", "rename", "ignore", "where", "bounds"), required=("files",))
    rename, where = (fields.mapping(keys.get(key), f"`{key}`") for key in ("rename", "where"))
    for key in ("files", "bounds"):
        if key in keys and not fields.several(keys[key]):
            fields.note(keys[key].at, f"`{key}` is empty", "fill it or remove it")
    names = {old: Setting(fields.text(new, "a parameter's name"), new.at) for old, new in rename.items.items()}
    for old in (old for old, new in names.items() if not new.value):
        fields.note(rename.keys[old], f"`rename` gives `{old}` no name", "name a parameter, or use `ignore`")
    bounds = (fields.count(item, "a bound", least=1) for item in fields.several(keys.get("bounds")))
    return Source(
        tuple(file for item in fields.several(keys.get("files")) for file in _files(item, folder, fields)),
        names,
        frozenset(fields.text(item, "a key to ignore") or "" for item in fields.several(keys.get("ignore"))),
        {
            key: Setting([fields.value(one) for one in fields.several(item) or [item]], where.keys[key])
            for key, item in where.items.items()
        },
        tuple(sorted(set(filter(None, bounds)))) or DEFAULT_BOUNDS,
    )


def _files(node: Node, folder: Path, fields: Fields) -> tuple[File, ...]:
    pattern = fields.text(node, "a table's path")
    if not pattern:
        fields.note(node.at, "`tables` names no file here", "give a file, a folder or a glob")
        return ()
    if os.path.isfile(folder / pattern):
        names = [pattern]
    else:
        start = glob.escape(pattern) if os.path.isdir(folder / pattern) else pattern
        patterns = (start, os.path.join(start, "**", "*"))
        found = (name for one in patterns for name in glob.glob(one, root_dir=folder, recursive=True))
        names = [name for name in found if name.lower().endswith(_SUFFIXES) and os.path.isfile(folder / name)]
    if not names:
        parent = os.path.dirname(pattern)
        nearby = glob.glob(os.path.join(glob.escape(parent), "*"), root_dir=folder)
        remedy = did_you_mean(pattern, set(nearby) - {pattern}, "give a path relative to the manifest")
        fields.note(node.at, f"`{pattern}` names no .json, .csv or .tsv file", remedy)
    elif pattern.lower().endswith(_WORKBOOKS):
        fields.note(node.at, f"`{pattern}` is a workbook", "save the sheet as CSV")
        return ()
    return tuple(File(folder / name, name) for name in sorted({_relative(name, folder) for name in names}))


def _relative(name: str, folder: Path) -> str:
    """An absolute path outside the manifest's folder stays, as its relative form would move with the checkout."""
    path, home = Path(os.path.normpath(name)), os.path.abspath(folder)
    return (path.relative_to(home) if path.is_relative_to(home) else path).as_posix()
