"""What every kind of entry shares: its record in the registry, and the common keys."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from build_farm.analysis.limits import LIMITABLE
from build_farm.manifest.fields import Fields, Mapping, Node, Scalar, alternatives, is_absent, items_of
from build_farm.manifest.keys import (
    BOOLEAN,
    ROW,
    SCALAR,
    TEXT,
    Key,
    Schema,
    Section,
    Type,
    integer,
    list_of,
    located,
    mapping_of,
    section,
    text_where,
)
from build_farm.manifest.target_keys import TARGET, distinct
from build_farm.model.calls import NATIVE_OP, NATIVE_OP_FORMS
from build_farm.model.manifest import Entry, OpSpec, Row, Setting
from build_farm.model.release import NAME_RULE, is_name
from build_farm.model.targets import PLACEHOLDERS

# Linux starts no process with a variable of over 128 KiB.
_MAX_ENV_BYTES = 100_000
# The fields that all entries have, as keyword arguments.
Common = dict[str, Any]


class Kind(NamedTuple):
    """A kind of entry."""

    # The key that says what to build. Under `kernels`, it also gives an entry its kind.
    key: str
    keys: dict[str, Key]
    # Returns what there is to build, which is nothing if the entry has too many errors.
    read: Callable[[Section, Common, Fields], Sequence[Entry | OpSpec]]
    # The top-level key under which such entries are listed.
    under: str = "kernels"
    needs_targets: bool = True
    # The default of `generalize`.
    generalizes: bool = False
    # JSON Schema for what one key requires of another.
    schema: Schema | None = None


def _env(fields: Fields, node: Node, what: str) -> dict[str, str]:
    mapping, env = fields.mapping(node, what), {}
    for key, value in mapping.items.items():
        at = mapping.keys[key]
        env[key] = value.text if isinstance(value, Scalar) and is_absent(value) else fields.text(value, f"`{key}`")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            fields.invalid(at, f"invalid environment variable `{key}`", "use letters, digits and `_`", name=key)
            del env[key]
        elif not fields.is_within(len(env[key].encode()), _MAX_ENV_BYTES, f"`{key}`", "bytes", at):
            del env[key]
        elif reason := fields.why_reserved(key, env[key]):
            fields.error("unsupported", at, f"`env` cannot set {key}: {reason}", "remove it", name=key)
            del env[key]
        # Only a near miss is an error: other text in braces may be meant for the program.
        for word in set(re.findall(r"\{(\w+)\}", env.get(key, ""))) - PLACEHOLDERS.keys():
            for meant in difflib.get_close_matches(word.lower(), PLACEHOLDERS, n=1, cutoff=0.75):
                fields.unknown(at, "placeholder", f"{{{word}}}", [f"{{{meant}}}"])
    return env


def _rule(fields: Fields, node: Node, what: str) -> Row:
    mapping, settings = fields.mapping(node, f"a rule of {what}"), {}
    for key, item in mapping.items.items():
        if key == "target":
            values = [target.name for one in items_of(item) if (target := TARGET.read(fields, one, "`target`"))]
        else:
            values = list(map(fields.value, alternatives(item)))
        settings[key] = Setting(values, mapping.keys[key])
    # A rule that could not be read must not match everything.
    return Row(settings if isinstance(node, Mapping) else {"target": Setting([], node.at)}, node.at)


def _module(fields: Fields, node: Node, what: str) -> Setting | None:
    text = fields.text(node, what)
    if re.fullmatch(r".+\.py|\w+(\.\w+)*", text):
        return Setting(text, node.at)
    if isinstance(node, Scalar) and not is_absent(node):
        fields.invalid(node.at, f"invalid module `{text}`", "write `package.module` or `folder/file.py`", value=text)
    return None


def _place(fields: Fields, node: Node, what: str) -> str:
    before, text = len(fields.problems), fields.text(node, what)
    return text if len(fields.problems) == before and fields.is_place(text, node.at) else ""


def place_key(description: str) -> Key:
    """A required key that names a kernel or function. Its value is empty if it is invalid."""
    place = Type({"type": "string", "pattern": r"^(.+\.py|[^:/ ]+):[^:/ ]+$"}, _place, str)
    return Key(f"{description}: `package.module:name` or `folder/file.py:name`.", place, required=True)


def name_key(description: str) -> Key:
    schema = {"type": ["string", "number"], "pattern": "^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"}
    return Key(f"{description}: {NAME_RULE}.", text_where(schema, is_name, "name", f"use {NAME_RULE}"), required=True)


_OPTIONS = {
    "num_warps": {"description": "Waves in a work-group."},
    "num_stages": {"description": "The depth of software pipelining."},
    "waves_per_eu": {"description": "AMD only: the occupancy for which registers are allotted."},
}
_LIMITS = {
    "lds_bytes": "LDS (shared memory) for a work-group.",
    "threads": "Threads in a work-group.",
    "registers": "Vector registers for a thread.",
    "spills": "Spilled registers for a thread.",
    "scratch_bytes": "Scratch memory for a thread.",
}

CONFIG = Type(ROW.schema | {"properties": _OPTIONS}, Fields.row)
RULES = list_of(Type(ROW.schema | {"properties": {"target": list_of(TARGET).schema}}, _rule))
FALLBACKS = Key("Applied in turn to a config that fails; the first that builds replaces it.", list_of(CONFIG))
# The keys that the top level has too.
INHERITED = {
    "targets": Key(
        "The architectures to build for. An entry's replace the manifest's.", list_of(TARGET, allow_empty=False)
    ),
    "env": Key(
        "Variables that the workers see. An entry's are merged over the manifest's.",
        Type(mapping_of(SCALAR).schema, _env, dict),
    ),
    "limits": Key(
        "Resource limits that are tighter than the hardware's.",
        section({name: Key(_LIMITS[name], integer()) for name in LIMITABLE}),
    ),
}
COMMON_KEYS = {
    "name": name_key("The entry's name, which is unique in the manifest"),
    **INHERITED,
    "setup": Key("Modules or files that a worker imports before any kernel.", list_of(Type(TEXT.schema, _module))),
    "native_ops": Key(
        "Native modules and ops that cannot load with no GPU, and get stand-ins.",
        list_of(text_where(TEXT.schema, re.compile(NATIVE_OP).fullmatch, "native op", NATIVE_OP_FORMS)),
    ),
    "known_failures": Key("Rules. A variant that matches one is dropped if it fails.", RULES),
}

COVERAGE_KEYS = {
    "generalize": Key("Also build variants that serve any shape and alignment. Default: only for recordings.", BOOLEAN),
    "dynamic": Key("Integer constexprs to compile as run-time arguments.", list_of(located(TEXT))),
}


def common_fields(kind: Kind, keys: Section, top: Section, fields: Fields) -> Common:
    """Merge an entry's common keys over those of the top level."""
    has_targets = "targets" in keys.nodes or items_of(top.nodes.get("targets"))
    if kind.needs_targets and keys.nodes and not has_targets:
        remedy = "add `targets: [gfx942]` here or at the top level"
        fields.error("missing-key", keys.at, "the entry has no targets", remedy, name="targets")
    choices = (keys["generalize"], top["generalize"], kind.generalizes) if "generalize" in kind.keys else (False,)
    return {
        "name": keys["name"],
        "at": keys.at,
        "kernel": keys[kind.key],
        "kernel_at": keys.position(kind.key),
        "targets": distinct(filter(None, (keys if "targets" in keys.nodes else top)["targets"])),
        "limits": {name: n for given in (top, keys) for name, n in given["limits"].items() if n is not None},
        "env": top["env"] | keys["env"],
        "setup": tuple(filter(None, top["setup"] + keys.get("setup", ()))),
        "native_ops": tuple(dict.fromkeys(filter(None, top["native_ops"] + keys.get("native_ops", ())))),
        "known_failures": keys.get("known_failures", ()),
        "generalize": next(choice for choice in choices if choice is not None),
        "dynamic": keys.get("dynamic", ()),
    }
