"""The entries under `kernels`, and the keys that they share with the top level."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from build_farm.analysis.limits import LIMITABLE
from build_farm.manifest.document import Mapping, Node, Scalar, Sequence
from build_farm.manifest.entries.call import CALL_KEYS, read_call
from build_farm.manifest.entries.prebuilt import OBJECT_KEYS, with_objects
from build_farm.manifest.entries.recording import read_recording
from build_farm.manifest.fields import Fields, is_absent
from build_farm.manifest.tables import with_tables
from build_farm.manifest.target_table import TargetTable
from build_farm.model.manifest import CallEntry, Entry, KernelEntry, Pin, PrebuiltEntry, Row, Setting
from build_farm.model.targets import PLACEHOLDERS, Target

DEFAULT_KEYS = ("targets", "define_targets", "env", "limits", "setup")
_COMMON_KEYS = ("name", "targets", "limits", "env", "setup", "known_failures")
_KEYS = {
    "kernel": ("signature", "configs", "matrix", "exclude", "winners", "tables", "fallbacks"),
    "call": (*CALL_KEYS, "fallbacks"),
    "objects": OBJECT_KEYS,
    "recording": (),
}
_RESERVED_ENV = {
    "TRITON_DISABLE_LINE_INFO": "line info would put source paths into the code objects",
    "TRITON_INTERPRET": "the interpreter compiles nothing",
    "TRITON_OVERRIDE_ARCH": "`targets` chooses the architecture",
    "TRITON_KERNEL_OVERRIDE": "overridden IR is no part of a kernel's identity",
    "TRITON_INSTRUMENTATION_MODE": "instrumented kernels need Triton's own launcher",
    "FLYDSL_GPU_ARCH": "`targets` chooses the architecture",
    "FLYDSL_DEBUG_ENABLE_DEBUG_INFO": "debug info would put source paths into the code objects",
    "FLYDSL_COMPILE_LLVM_DIR": "another LLVM is no part of a kernel's identity",
    "PYTHONPATH": "`python_path` says where modules are",
}


@dataclass(frozen=True)
class Defaults:
    """What an entry takes from the top level. `targets` is None where that has no such key."""

    table: TargetTable
    targets: tuple[Target, ...] | None
    limits: dict[str, int]
    env: dict[str, str]
    # The manifest's folder, as the user spelled it.
    folder: Path
    setup: tuple[Setting, ...] = ()


def read_defaults(keys: dict[str, Node], folder: Path, fields: Fields) -> Defaults:
    table = TargetTable(keys.get("define_targets"), fields)
    targets = table.select(keys["targets"]) if fields.several(keys.get("targets")) else None
    limits, env = read_limits(keys.get("limits"), fields), read_env(keys.get("env"), fields)
    return Defaults(table, targets, limits, env, folder, _setup(keys.get("setup"), fields))


def read_entry(node: Node, defaults: Defaults, fields: Fields) -> tuple[Entry, list[Entry]]:
    """The entry as written, and what there is to build of it: nothing if too little can be read."""
    written = node.items if isinstance(node, Mapping) else {}
    kind = next((kind for kind in _KEYS if kind in written), None) or _nearest_kind(written)
    keys = fields.record(node, f"a `{kind}` entry", (*_COMMON_KEYS, kind, *_KEYS[kind]), required=("name", kind))
    targets = defaults.table.select(keys["targets"]) if "targets" in keys else defaults.targets
    if targets is None and isinstance(node, Mapping) and kind != "recording":
        fields.note(node.at, "the entry has no targets", "add `targets: [gfx942]` here or at the top level")
    for key in ("targets", "configs"):
        if key in keys and not fields.several(keys[key]):
            fields.note(keys[key].at, f"`{key}` is empty, so the entry yields nothing", "fill it or remove it")

    before = len(fields.problems)
    entry = KernelEntry(
        name=fields.name(keys.get("name")) or "",
        at=node.at,
        kernel=kind if kind == "objects" else fields.text(keys.get(kind), f"`{kind}`") or "",
        kernel_at=keys.get(kind, node).at,
        signatures=_rows(keys.get("signature"), "`signature`", fields) or (Row({}, node.at),),
        configs=_rows(keys.get("configs"), "a config", fields) or (Row({}, node.at),),
        matrix=_matrix(keys.get("matrix"), fields),
        excludes=tuple(_exclude(rule, defaults.table, fields) for rule in fields.several(keys.get("exclude"))),
        targets=targets or (),
        limits=defaults.limits | read_limits(keys.get("limits"), fields),
        env=defaults.env | read_env(keys.get("env"), fields),
        winners=tuple(_pin(item, fields) for item in fields.several(keys.get("winners"))),
        fallbacks=_rows(keys.get("fallbacks"), "a fallback", fields),
        known_failures=tuple(_exclude(n, defaults.table, fields) for n in fields.several(keys.get("known_failures"))),
        setup=defaults.setup + _setup(keys.get("setup"), fields),
    )
    shared = {
        name: getattr(entry, name)
        for name in ("name", "at", "kernel", "kernel_at", "targets", "limits", "env", "setup", "known_failures")
    }
    if kind == "objects":
        prebuilt = with_objects(PrebuiltEntry(**shared, files=()), keys, defaults.folder, fields)
        return prebuilt, [prebuilt] if prebuilt.files else []
    if kind == "call":
        traced = CallEntry(**shared, call=read_call(keys, node.at, fields), fallbacks=entry.fallbacks)
        # Calling host code with arguments that could not be read would only echo that.
        is_sound = entry.kernel and len(fields.problems) == before and fields.is_place(entry.kernel, entry.kernel_at)
        return traced, [traced] if is_sound else []
    if not entry.kernel:
        return entry, []
    if kind == "recording":
        path = defaults.folder / entry.kernel
        return entry, read_recording(path, entry, defaults.table, fields, chosen="targets" in keys)
    _check_overlap(entry, fields)
    if "tables" in keys:
        entry = with_tables(entry, keys["tables"], defaults.folder, fields, listed="configs" in keys)
        if not entry.configs:
            return entry, []
    return entry, [entry] if fields.is_place(entry.kernel, entry.kernel_at) else []


def _nearest_kind(keys: Iterable[str]) -> str:
    near = (difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.75) for key in keys)
    return next(filter(None, near), ["kernel"])[0]


def _pin(node: Node, fields: Fields) -> Pin:
    keys = fields.record(node, "a winner", ("when", "config"), required=("config",))
    when, config = (
        fields.row(keys[key], f"`{key}`") if key in keys else Row({}, node.at) for key in ("when", "config")
    )
    return Pin(when, config)


def combinations(entry: Entry) -> int:
    """How many variants the entry lists, before `exclude`."""
    if not isinstance(entry, KernelEntry):
        return max(len(entry.targets), 1)
    rows = sum(row.serves(target) for row in entry.configs for target in entry.targets) or len(entry.configs)
    return max(rows, 1) * math.prod(max(len(axis), 1) for axis in (entry.signatures, *entry.matrix.values()))


def read_limits(node: Node | None, fields: Fields) -> dict[str, int]:
    counts = {key: fields.count(n, f"`{key}`") for key, n in fields.record(node, "`limits`", LIMITABLE).items()}
    return {key: count for key, count in counts.items() if count is not None}


def read_env(node: Node | None, fields: Fields) -> dict[str, str]:
    mapping, env = fields.mapping(node, "`env`"), {}
    for key, value in mapping.items.items():
        at = mapping.keys[key]
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            fields.note(at, f"`{key}` cannot be an environment variable", "use letters, digits and `_`")
        elif key in _RESERVED_ENV and (key, getattr(value, "text", "")) != ("TRITON_DISABLE_LINE_INFO", "1"):
            fields.note(at, f"`env` cannot set {key}: {_RESERVED_ENV[key]}", "remove it")
        elif isinstance(value, Scalar) and is_absent(value):
            env[key] = value.text
        else:
            env[key] = fields.text(value, f"`{key}`") or ""
        # Other text in braces is the program's own business.
        for word in set(re.findall(r"\{(\w+)\}", env.get(key, ""))) - PLACEHOLDERS.keys():
            for meant in difflib.get_close_matches(word.lower(), PLACEHOLDERS, n=1, cutoff=0.75):
                fields.note(at, f"`{{{word}}}` in `{key}` stands for nothing", f"did you mean `{{{meant}}}`?")
    return env


def _setup(node: Node | None, fields: Fields) -> tuple[Setting, ...]:
    found = []
    for item in fields.several(node):
        text = fields.text(item, "`setup`")
        if text is not None and re.fullmatch(r".+\.py|\w+(\.\w+)*", text):
            found.append(Setting(text, item.at))
        elif text is not None:
            fields.note(item.at, f"`{text}` does not name a module", "write `package.module` or `folder/file.py`")
    return tuple(found)


def _rows(node: Node | None, what: str, fields: Fields) -> tuple[Row, ...]:
    return tuple(fields.row(item, what) for item in fields.several(node))


def _alternatives(node: Node) -> list[Node]:
    return node.items if isinstance(node, Sequence) else [node]


def _matrix(node: Node | None, fields: Fields) -> dict[str, tuple[Setting, ...]]:
    mapping, matrix = fields.mapping(node, "`matrix`"), {}
    for key, values in mapping.items.items():
        at = mapping.keys[key]
        matrix[key] = tuple(Setting(fields.value(item), at) for item in _alternatives(values))
        if not matrix[key]:
            fields.note(at, f"`{key}` has no values, so the entry yields nothing", "list at least one")
            matrix[key] = (Setting(None, at),)
    return matrix


def _exclude(node: Node, table: TargetTable, fields: Fields) -> Row:
    mapping, settings = fields.mapping(node, "a rule"), {}
    for key, item in mapping.items.items():
        if key == "target":
            values = [target.name for target in table.select(item)]
        else:
            values = [fields.value(alternative) for alternative in _alternatives(item)]
        settings[key] = Setting(values, mapping.keys[key])
    # A rule that could not be read must not exclude everything.
    return Row(settings if isinstance(node, Mapping) else {"target": Setting([], node.at)}, node.at)


def _check_overlap(entry: KernelEntry, fields: Fields) -> None:
    """A name set in two places would silently lose one of its values."""
    places = {
        "signature": {k: s for row in entry.signatures for k, s in row.settings.items() if s.value != "constexpr"},
        "configs": {key: setting for row in entry.configs for key, setting in row.settings.items()},
        "matrix": {key: values[0] for key, values in entry.matrix.items()},
    }
    for first, second in (("signature", "configs"), ("signature", "matrix"), ("configs", "matrix")):
        for key in places[first].keys() & places[second].keys():
            cause = f"`{key}` is set in both `{first}` (line {places[first][key].at.line}) and `{second}`"
            fields.note(places[second][key].at, cause, "keep one of the two")
