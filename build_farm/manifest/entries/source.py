"""A `source:` entry: a HIP or CUDA kernel with the configs to build it for."""

import os
import re
import shlex

from build_farm.manifest import lookups
from build_farm.manifest.entries.common import COMMON_KEYS, CONFIG, Common, Kind
from build_farm.manifest.entries.kernel import CONFIG_KEYS, check_overlap, read_configs
from build_farm.manifest.fields import Fields, Mapping, Node, items_of
from build_farm.manifest.input_files import portable_path
from build_farm.manifest.keys import ROW, TEXT, Key, Section, Type, list_of, located, section_schema, text_where
from build_farm.manifest.op_contract import read_expression
from build_farm.model.manifest import PLACEHOLDER, CppSource, Row, Setting, SourceEntry

_BACKENDS = ("hip", "cuda")
_FUNCTION = re.compile(r"\s*(::)?[A-Za-z_{][\w:{}]*\s*(<[^\n\r;]*>)?\s*")


def _path(fields: Fields, node: Node, what: str, *, is_folder: bool) -> str:
    before, text = len(fields.problems), fields.text(node, what)
    if len(fields.problems) > before:
        return ""
    if not text or not (lookups.is_folder if is_folder else lookups.is_file)(fields.folder / text):
        beside = os.path.dirname(text)
        names = os.listdir(fields.folder / beside) if os.path.isdir(fields.folder / beside) else []
        noun = "include folder" if is_folder else "source file"
        nearby = {os.path.join(beside, name) for name in names} - {text}
        fields.unknown(node.at, noun, text, nearby, f"give the {noun}'s path, relative to the manifest")
    elif re.search(r'["\n\r]', text):
        fields.invalid(node.at, f"C++ cannot include the path {text!r}", "rename it", path=text)
    else:
        return portable_path(text, fields.folder)
    return ""


def _size(fields: Fields, node: Node, what: str) -> Setting:
    """An expression of config keys, which may be in braces as in `function`."""
    if isinstance(node, Mapping) and len(node.items) == 1 and not items_of(*node.items.values()):
        text = next(iter(node.items))  # YAML reads a bare {KEY} as a mapping.
    else:
        text = PLACEHOLDER.sub(r"\1", fields.text(node, what))
    return Setting(read_expression(text, node.at, None, fields), node.at)


def _flag_list(fields: Fields, node: Node, what: str) -> tuple[Setting, ...]:
    """One string is split as a shell would. The items of a list are taken as they are."""
    items = items_of(node)
    try:
        words = [shlex.split(fields.text(it, what)) if it is node else [fields.text(it, what)] for it in items]
    except ValueError as error:
        fields.error("syntax", node.at, f"invalid {what}: {error}", "write a list of flags")
        return ()
    return tuple(Setting(word, item.at) for item, some in zip(items, words, strict=True) for word in some if word)


_FLAG_LIST = Type(list_of(TEXT).schema, _flag_list, tuple)
_VENDOR_FLAGS = {"hip": Key("For clang.", _FLAG_LIST), "cuda": Key("For NVRTC.", _FLAG_LIST)}


def _flags(fields: Fields, node: Node, what: str) -> dict[str, tuple[Setting, ...]]:
    if isinstance(node, Mapping):
        return dict(Section(_VENDOR_FLAGS, fields, node, what))
    return dict.fromkeys(_BACKENDS, _flag_list(fields, node, what))


_SIZE = Type({"type": ["string", "integer"]}, _size)
# The keys that name a C++ kernel, here and in an op.
SOURCE_KEYS = {
    "source": Key(
        "A .hip or .cu file, relative to the manifest. One file may serve both vendors.",
        Type(TEXT.schema, lambda *args: _path(*args, is_folder=False), str),
        required=True,
    ),
    "function": Key(
        "A `__global__` function, such as `axpy<{T}>`. Config keys fill the braces; the others become macros.",
        located(text_where(TEXT.schema, _FUNCTION.fullmatch, "function", "write a name, or `name<{KEY}, 4>`")),
        required=True,
    ),
    "include": Key(
        "Folders that are searched for headers, relative to the manifest.",
        list_of(Type(TEXT.schema, lambda *args: _path(*args, is_folder=True))),
    ),
    "flags": Key(
        "Compiler flags: a list, or one for each of `hip` and `cuda`.",
        Type(
            {"if": ROW.schema, "then": section_schema(_VENDOR_FLAGS), "else": _FLAG_LIST.schema},
            _flags,
            lambda: dict.fromkeys(_BACKENDS, ()),
        ),
    ),
    "block": Key("The work-group's size: an expression of config keys, or [x, y, z].", list_of(_SIZE)),
    "dynamic_lds_bytes": Key("The LDS that a launch asks for: an expression of config keys.", _SIZE),
}
_KEYS = COMMON_KEYS | SOURCE_KEYS | CONFIG_KEYS
_KEYS["configs"] = Key("Template arguments and macros, side by side.", list_of(CONFIG, allow_empty=False))


def read_source(keys: Section, fields: Fields) -> CppSource | None:
    """Return None if one of SOURCE_KEYS has an error."""
    if len(keys["block"]) > 3:
        remedy = "write one size, or `[x, y, z]`"
        fields.invalid(keys.position("block"), "`block` has more than three sizes", remedy, name="block")
    if keys.invalid & SOURCE_KEYS.keys():
        return None
    lds_bytes = keys["dynamic_lds_bytes"] or Setting("0", keys.at)
    return CppSource(keys["function"], keys["include"], keys["flags"], keys["block"], lds_bytes)


def _read(keys: Section, common: Common, fields: Fields) -> list[SourceEntry]:
    entry = SourceEntry(
        **common,
        cpp=read_source(keys, fields),
        signatures=(Row({}, keys.at),),
        configs=read_configs(keys, common, fields),
        matrix=keys["matrix"],
        excludes=keys["exclude"],
        fallbacks=keys["fallbacks"],
    )
    check_overlap(entry, fields)
    return [entry] if entry.cpp and entry.configs else []


KIND = Kind("source", _KEYS, _read)
