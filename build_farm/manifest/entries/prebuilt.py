"""The keys of an `objects:` entry."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from build_farm.manifest.document import Node
from build_farm.manifest.fields import Fields
from build_farm.model.errors import did_you_mean
from build_farm.model.manifest import PrebuiltEntry

OBJECT_KEYS = ("block", "dynamic_lds_bytes")
_SUFFIXES = (".co", ".hsaco", ".cubin")


def with_objects(entry: PrebuiltEntry, keys: Mapping[str, Node], folder: Path, fields: Fields) -> PrebuiltEntry:
    before = len(fields.problems)
    files = {file for node in fields.several(keys.get("objects")) for file in _files(node, folder, fields)}
    block = tuple(fields.count(node, "`block`", least=1) or 1 for node in fields.several(keys.get("block")))
    if len(block) > 3:
        fields.note(keys["block"].at, "`block` has more than three sizes", "write a number, or `[x, y, z]`")
    lds = fields.count(keys["dynamic_lds_bytes"], "`dynamic_lds_bytes`") if "dynamic_lds_bytes" in keys else 0
    if not files and len(fields.problems) == before:
        fields.note(entry.kernel_at, "`objects` is empty, so the entry yields nothing", "name a file or a folder")
    return replace(entry, files=tuple(sorted(files)), block=block, dynamic_lds_bytes=lds or 0) if files else entry


def _files(node: Node, folder: Path, fields: Fields) -> list[str]:
    """Relative to the manifest, since they go into the release."""
    text = fields.text(node, "`objects`")
    if text is None:
        return []
    if os.path.isfile(folder / text):
        return [os.path.relpath(folder / text, folder)]
    pattern = os.path.join(glob.escape(text), "**") if os.path.isdir(folder / text) else text
    paths = (folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))
    found = [os.path.relpath(path, folder) for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]
    if not found:
        nearby = (os.path.join(os.path.dirname(text), p.name) for p in (folder / text).parent.glob("*"))
        remedy = did_you_mean(
            text, set(nearby) - {text}, "give a file, a folder or a pattern, relative to the manifest"
        )
        fields.note(node.at, f"`{text}` matches no .co, .hsaco or .cubin file", remedy)
    return found
