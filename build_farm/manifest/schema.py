"""The JSON Schema of manifests, from which editors complete keys. The reader checks more, and has the last word."""

from typing import Any

from build_farm.manifest.reader import VERSION
from build_farm.model.release import NAME_RULE
from build_farm.model.targets import TARGETS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_MAPPING: Schema = {"type": "object"}
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
_TYPES = ["*bf16:16", "*fp16:16", "*fp32:16", "*i32:16", "*bf16:16:small", "i32", "i32:16", "i64", "fp32", "u1"]


def _about(description: str, schema: Schema) -> Schema:
    return {"description": description, **schema}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _several(item: Schema) -> Schema:
    """One item may stand for a list of one. Unlike `anyOf`, this points an error at the item that has it."""
    return {"if": {"type": "array"}, "then": {"items": item}, "else": item}


def _values(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def _count(description: str, least: int = 0) -> Schema:
    return _about(description, {"type": "integer", "minimum": least})


def _record(keys: Schema, *required: str) -> Schema:
    """Keys that start with `x-` or `.` hold anchors."""
    fixed = {
        "type": "object",
        "properties": keys,
        "patternProperties": {r"^(x-|\.)": {}},
        "additionalProperties": False,
    }
    return fixed | ({"required": list(required)} if required else {})


def _place(description: str) -> Schema:
    pattern = r"^(.+\.py|[^:/ ]+):[^:/ ]+$"
    return _about(f"{description}: `package.module:name` or `folder/file.py:name`.", _TEXT | {"pattern": pattern})


def _name(description: str) -> Schema:
    pattern = "^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"
    return _about(f"{description}: {NAME_RULE}.", {"type": ["string", "number"], "pattern": pattern})


_TARGET = {"anyOf": [{"enum": list(TARGETS)}, _TEXT | {"pattern": "^([Gg][Ff][Xx]|[Ss][Mm]_?)[0-9]"}]}
_LIMITS = _record(
    {
        "lds_bytes": _count("LDS (shared memory) for a work-group."),
        "threads": _count("Threads in a work-group."),
        "registers": _count("Vector registers for a thread."),
        "spills": _count("Spilled registers for a thread."),
        "scratch_bytes": _count("Scratch memory for a thread."),
    }
)
_DEFINED_TARGET = _record(
    {
        "like": _about("A target of the same vendor, whose limits this one takes.", _TARGET),
        "lds_bytes": _count("The LDS that a work-group may use.", 1),
        "max_threads": _count("The threads that a work-group may have.", 1),
        "tensor_memory_columns": _count("The columns of tensor memory."),
        "wave_size": _about("It must be the architecture's own.", {"enum": [32, 64]}),
        "compute_units": _count("The CU or SM count that traced host code is told.", 1),
        "device_name": _about("The product's name that traced host code is told.", _TEXT),
    }
)
_CONFIG = _MAPPING | {
    "properties": {
        "num_warps": {"description": "Waves in a work-group."},
        "num_stages": {"description": "The depth of software pipelining."},
        "waves_per_eu": {"description": "AMD only: the occupancy for which registers are allotted."},
    }
}
_TABLE = _record(
    {
        "files": _about("Files, folders or globs, relative to the manifest.", _several(_TEXT)),
        "rename": _about("Maps a table's key to a parameter or compiler option.", _values(_TEXT)),
        "ignore": _about("Keys that only the host reads.", _several(_SCALAR)),
        "where": _about("Keeps the rows that have this value, or one in this list.", _MAPPING),
        "bounds": _about("The bounds of M that the host looks at.", _several({"type": "integer", "minimum": 1})),
    },
    "files",
)
_WINNER = _record(
    {
        "when": _about("The arguments of the launch; a tensor goes by its element type.", _MAPPING),
        "config": _about("The built config to take without timing.", _CONFIG),
    },
    "config",
)
_RULES = _several(_MAPPING | {"properties": {"target": _several(_TARGET)}})

_INHERITED = {
    "targets": _about("The architectures to build for. An entry's replace the manifest's.", _several(_TARGET)),
    "env": _about("Variables that the workers see. An entry's are merged over the manifest's.", _values(_SCALAR)),
    "limits": _about("Resource limits that are tighter than the hardware's.", _LIMITS),
}
_SETUP = _about("Modules or files that a worker imports before any kernel.", _several(_TEXT))
_COMMON = {
    "name": _name("The entry's name, which is unique in the manifest"),
    **_INHERITED,
    "setup": _SETUP,
    "known_failures": _about("Rules. A variant that matches one is dropped if it fails.", _RULES),
}
_TABLES = _about("Tuned tables, in JSON or CSV.", _several({"if": _MAPPING, "then": _TABLE, "else": _TEXT}))
_SHAPES = _about(
    "Each is the product of its variables' values: numbers, `1..8192`, `16..8192 step 16`, or lists of those.",
    _several(_values(_several(_SCALAR))),
)
_FALLBACKS = _about("Laid in turn over a config that fails; the first that builds stands in.", _several(_CONFIG))

# By the key that gives an entry its kind.
_ENTRIES = {
    "kernel": {
        "kernel": _place("A kernel whose variants are listed here"),
        "signature": _about(
            "The type of each run-time argument. A list of signatures builds each.",
            _several(_values({"examples": _TYPES})),
        ),
        "configs": _about("Constexprs and compiler options, side by side.", _several(_CONFIG)),
        "matrix": _about("A list of values for each name. Their product multiplies `configs`.", _CONFIG),
        "exclude": _about("Rules. A variant is left out if it matches every key of one.", _RULES),
        "winners": _about("Pinned `@autotune` winners.", _several(_WINNER)),
        "tables": _TABLES,
        "fallbacks": _FALLBACKS,
    },
    "call": {
        "call": _place("A host function, which is traced for the variants that it launches"),
        "args": _about('Named or positional arguments, such as "bf16[M, K]".', {"type": ["object", "array"]}),
        "kwargs": _about("Named arguments, beside a list in `args`.", _MAPPING),
        "shapes": _SHAPES,
        "backward": _about("Also follow autograd from the outputs.", {"type": "boolean"}),
        "data": _about("The values to try where host code reads a tensor's data.", {}),
        "fallbacks": _FALLBACKS,
    },
    "objects": {
        "objects": _about("Prebuilt .co, .hsaco or .cubin files: paths, folders or globs.", _several(_TEXT)),
        "block": _about("The work-group's size: a number, or [x, y, z].", _several({"type": "integer", "minimum": 1})),
        "dynamic_lds_bytes": _count("The LDS that a launch asks for, beyond the object's own."),
    },
    "recording": {"recording": _about("A file that `build-farm record` wrote.", _TEXT)},
}
_OP = {
    "name": _about("What `release.op` takes.", _TEXT | {"pattern": "^[A-Za-z][A-Za-z0-9_]*$"}),
    "kernel": _place("The kernel that computes it"),
    "args": _about('Each argument: a tensor such as "bf16[M, K]", or `fp32`.', _values(_TEXT)),
    "writes": _about("The arguments that it writes.", _several(_TEXT)),
    "shapes": _SHAPES,
    "pass": _about("What each of the kernel's parameters gets.", _several({"type": ["string", "object"]})),
    "grid": _about("An expression, or a list of up to three.", _several({"type": ["string", "integer"]})),
    "dtypes": _about("The dtypes that each variable may stand for.", _values(_several(_TEXT))),
    "constants": _about("Constexprs and compiler options. Text is an expression.", _CONFIG),
    "requires": _about("Conditions that a config must meet for a shape.", _several(_TEXT)),
    "tables": _TABLES,
    **_INHERITED,
}


def manifest_schema() -> Schema:
    kinds = {kind: _record(_COMMON | keys, "name", kind) for kind, keys in _ENTRIES.items()}
    # Until an entry has its kind, an editor offers the keys that give it one.
    offered = _COMMON | {kind: keys[kind] for kind, keys in _ENTRIES.items()}
    entry: Schema = {"properties": offered, "required": ["name", "kernel"]}
    for kind in reversed(kinds):
        entry = {"if": {"required": [kind]}, "then": _ref(kind), "else": entry}
    op = _record(_OP, "name", "kernel", "args", "writes", "shapes", "pass", "grid")
    keys = {
        "version": _about("The version of the manifest's format.", {"const": VERSION}),
        "name": _name("The release's name"),
        **_INHERITED,
        "define_targets": _about("Further targets, by the compiler's name for each.", _values(_DEFINED_TARGET)),
        "python_path": _about("Folders that are searched for modules, relative to the manifest.", _several(_TEXT)),
        "kernels": _about("The entries.", _several(_ref("entry"))),
        "ops": _about("Kernels that are called by shape.", _several(_ref("op"))),
        "setup": _SETUP,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "build-farm manifest",
        **_record(keys, "version", "name"),
        "anyOf": [{"required": ["kernels"]}, {"required": ["ops"]}],
        "definitions": {"entry": entry, **kinds, "op": op},
    }
