"""A manifest's top-level keys, and the JSON Schema from which editors complete them. The reader checks more."""

import os
from pathlib import Path

from build_farm.manifest import lookups
from build_farm.manifest.entries import KINDS
from build_farm.manifest.entries.common import COMMON_KEYS, COVERAGE_KEYS, INHERITED, name_key
from build_farm.manifest.fields import Fields, Node
from build_farm.manifest.keys import TEXT, Key, Schema, Type, list_of, section_schema
from build_farm.manifest.target_keys import TARGET, TARGET_DEFINITIONS

VERSION = 1
# The kinds that are listed under `kernels`, by the key that selects each.
KERNEL_KINDS = {kind.key: kind for kind in KINDS.values() if kind.under == "kernels"}


def _folder(fields: Fields, node: Node, what: str) -> str | None:
    folder, text = fields.folder.absolute(), fields.text(node, what)
    if lookups.is_folder(path := Path(os.path.normpath(folder), text)):
        return os.path.normpath(path)
    nearby = [path.name for path in folder.glob("*/")]
    fields.unknown(node.at, "`python_path` folder", text, nearby, "give a folder relative to the manifest")
    return None


TOP_LEVEL = {
    "version": Key("The version of the manifest's format.", Type({"const": VERSION}), required=True),
    "name": name_key("The release's name"),
    "define_targets": Key("Further targets, by the compiler's name for each.", TARGET_DEFINITIONS),
    **INHERITED,
    # It may be empty here, where each entry may have its own.
    "targets": INHERITED["targets"]._replace(type=list_of(TARGET)),
    "setup": COMMON_KEYS["setup"],
    "native_ops": COMMON_KEYS["native_ops"],
    "generalize": COVERAGE_KEYS["generalize"],
    "python_path": Key(
        "Folders that are searched for modules, relative to the manifest.", list_of(Type(TEXT.schema, _folder))
    ),
    "kernels": Key("The entries.", list_of(Type({"$ref": "#/definitions/entry"}))),
    "ops": Key("Kernels that are called by shape.", list_of(Type({"$ref": "#/definitions/op"}))),
}


def manifest_schema() -> Schema:
    # Until an entry has its kind, an editor offers the keys that give it one.
    offered = COMMON_KEYS | {key: kind.keys[key] for key, kind in KERNEL_KINDS.items()}
    entry: Schema = {"properties": section_schema(offered)["properties"], "required": ["name", "kernel"]}
    for name, kind in reversed(KINDS.items()):
        if kind.under == "kernels":
            entry = {"if": {"required": [kind.key]}, "then": {"$ref": f"#/definitions/{name}"}, "else": entry}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "build-farm manifest",
        **section_schema(TOP_LEVEL),
        "anyOf": [{"required": ["kernels"]}, {"required": ["ops"]}],
        "definitions": {"entry": entry}
        | {name: section_schema(kind.keys) | (kind.schema or {}) for name, kind in KINDS.items()},
    }
