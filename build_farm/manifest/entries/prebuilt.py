"""An `objects:` entry: code objects that are already built."""

import os
import re

from build_farm.manifest.entries.common import COMMON_KEYS, Common, Kind
from build_farm.manifest.fields import Fields, Node
from build_farm.manifest.input_files import find_files
from build_farm.manifest.keys import ROW, TEXT, Key, Section, Type, integer, list_of, located
from build_farm.model.arguments import BadTypeError, parse_type
from build_farm.model.manifest import PrebuiltEntry, Row, Setting


def _files(fields: Fields, node: Node, what: str) -> list[str]:
    """Paths are relative to the manifest, since they go into the release."""
    pattern = fields.text(node, what)
    if not pattern and getattr(node, "value", None) != "":  # Empty text is the manifest's own folder.
        return []
    names = find_files(pattern, node.at, (".co", ".hsaco", ".cubin"), fields, descend=False)
    return [os.path.relpath(fields.folder / name, fields.folder) for name in names]


def _signature(fields: Fields, node: Node, what: str) -> Row:
    row, settings = fields.row(node, what), {}
    for name, setting in row.settings.items():
        text = str(setting.value).strip()
        try:
            if not re.fullmatch(r"pointer|bytes<[1-9][0-9]{0,4}>", text):
                type_ = parse_type(text)
                if type_.kind in ("opaque", "descriptor") or type_.values:
                    remedy = "write a type such as `*bf16`, `pointer`, `i32` or `bytes<24>`"
                    raise BadTypeError(text, "is not a C++ type", remedy)
                text = str(type_)
        except BadTypeError as error:
            fields.invalid(setting.at, f"`{name}`: {error}", error.remedy, name=name)
        settings[name] = Setting(text, setting.at)
    return Row(settings, row.at)


_PATHS = list_of(Type(TEXT.schema, _files))
_KEYS = COMMON_KEYS | {
    "objects": Key("Code objects or offload bundles: paths, folders or globs.", _PATHS, required=True),
    "function": Key("The kernels to take, by symbol or by C++ name. Default: all.", list_of(located(TEXT))),
    "signature": Key("The name and type of each argument, in order.", Type(ROW.schema, _signature)),
    "block": Key("The work-group's size: a number, or [x, y, z].", list_of(integer(1))),
    "dynamic_lds_bytes": Key("The LDS that a launch asks for, beyond the object's own.", integer()),
}


def _read(keys: Section, common: Common, fields: Fields) -> list[PrebuiltEntry]:
    files, block = tuple(sorted(set().union(*keys["objects"]))), keys["block"]
    if len(block) > 3:
        remedy = "write a number, or `[x, y, z]`"
        fields.invalid(keys.position("block"), "`block` has more than three sizes", remedy, name="block")
    if not files and "objects" not in keys.invalid:
        fields.error("empty", common["kernel_at"], "`objects` is empty", "name a file or a folder", name="objects")
    common["kernel"], lds_bytes = "objects", keys["dynamic_lds_bytes"] or 0
    entry = PrebuiltEntry(
        **common,
        files=files,
        block=block,
        dynamic_lds_bytes=lds_bytes,
        functions=keys["function"],
        signature=None if "signature" in keys.invalid else keys["signature"],
    )
    return [entry] if files else []


KIND = Kind("objects", _KEYS, _read)
