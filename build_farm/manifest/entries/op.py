"""An item of `ops`: a kernel that is called by shape. The planner expands it into entries."""

import re

from msgspec.structs import replace

from build_farm.manifest.entries.common import CONFIG, INHERITED, Common, Kind, place_key
from build_farm.manifest.entries.source import SOURCE_KEYS, read_source
from build_farm.manifest.fields import Fields, Mapping, Node, Scalar, is_absent
from build_farm.manifest.keys import TEXT, Key, Section, Type, list_of, mapping_of, section, text_where
from build_farm.manifest.op_contract import CONTRACT_KEYS, read_contract, read_expression
from build_farm.manifest.tables.configs import read_tables
from build_farm.manifest.tables.op_rows import op_row
from build_farm.manifest.tables.sources import TABLES
from build_farm.model.manifest import OpRow, OpSpec, Setting
from build_farm.model.ops import Contract
from build_farm.model.release import is_name


def _expression(fields: Fields, node: Node, what: str) -> Setting:
    return Setting(read_expression(fields.text(node, what), node.at, None, fields), node.at)


_NAME = text_where(
    {"type": "string", "pattern": "^[A-Za-z][A-Za-z0-9_]*$"},
    lambda text: is_name(text) and re.fullmatch(r"[A-Za-z]\w*", text),
    "op name",
    "use up to 100 letters, digits and `_`, and start with a letter",
)
_AXES = list_of(Type({"type": ["string", "integer"]}, _expression))
_PASSED = list_of(Type({"type": ["string", "object"]}))
# The keys that say which kernel computes the op, and how it is launched.
_KERNEL_KEYS = {
    name: key._replace(required=False)
    for name, key in {
        "kernel": place_key("The Python kernel that computes it"),
        **SOURCE_KEYS,
        "pass": Key("What each of the kernel's parameters gets.", _PASSED),
        "grid": Key("An expression, or a list of up to three.", _AXES),
        "constants": Key("Constexprs, macros and compiler options. Text is an expression.", Type(CONFIG.schema)),
        "requires": Key("Conditions that a config must meet for a shape.", list_of(Type(TEXT.schema, _expression))),
    }.items()
}
_KEYS = {
    "name": Key("What `release.op` takes.", _NAME, required=True),
    **CONTRACT_KEYS,
    **_KERNEL_KEYS,
    "kernels": Key("Several kernels, by the name that a row's `kernel` gives.", mapping_of(section(_KERNEL_KEYS))),
    "tables": TABLES,
    **INHERITED,
}


def _read(keys: Section, common: Common, fields: Fields) -> list[OpSpec]:
    before = len(fields.problems)
    kernels = {label: setting.value for label, setting in (keys["kernels"] or {}).items()} or {"": keys}
    for label, kernel in kernels.items():
        _check_keys(kernel, keys, f"`{label}`" if label else "an op", fields)
    if len(fields.problems) > before or not all(keys[n] or n not in keys.invalid for n in _KEYS if _KEYS[n].required):
        return []
    contract = read_contract(keys, fields)
    ops = [_spec(label, kernel, keys, common, contract, fields) for label, kernel in kernels.items()]
    if "tables" in keys.nodes:
        tuned = read_tables(keys, ops[0].targets, fields, needed=set().union(*(op.names_read() for op in ops)))
        rows = tuple(op_row(item, contract, fields, list(kernels)) for item in tuned)
        ops = [replace(op, rows=rows) for op in ops]
    # Expanding an invalid op would only repeat its errors.
    if keys.invalid or len(fields.problems) > before:
        return []
    for label in kernels.keys() - {row.kernel for row in ops[0].rows}:
        cause, remedy = f"no row chooses `{label}`", f"give a row of `tables` the key `kernel: {label}`"
        fields.warn("unused", kernels[label].at, cause, remedy, name=label)
    return ops


def _check_keys(kernel: Section, op: Section, what: str, fields: Fields) -> None:
    """Check that one kernel is named, with the keys that it needs and no others."""
    given = {name for name, node in kernel.nodes.items() if not is_absent(node)}
    shared = {name for name in ("pass", "grid") if not is_absent(op.nodes.get(name))}
    needed = ["source", "function", "block"] if "source" in given else ["kernel"]
    for name in (name for name in (*needed, "pass", "grid") if name not in given | shared):
        fields.error("missing-key", kernel.at, f"{what} has no `{name}`", f"add `{name}: ...`", name=name)
    misplaced = [(kernel, name, "`source`") for name in given & {"kernel"} if "source" in given]
    misplaced += [(kernel, name, "`kernel`") for name in given & SOURCE_KEYS.keys() if "source" not in given]
    misplaced += [(op, name, "`kernels`") for name in op.nodes.keys() & {"kernel", *SOURCE_KEYS} if kernel is not op]
    for keys, name, other in misplaced:
        remedy = "remove it, or give each kernel its own keys under `kernels`"
        fields.error("conflict", keys.position(name), f"`{name}` cannot be used with {other}", remedy, name=name)


def _spec(label: str, kernel: Section, op: Section, common: Common, contract: Contract, fields: Fields) -> OpSpec:
    """Read one kernel of the op. Its `pass` and `grid` replace the op's, and its `constants` and `requires` add."""
    before, sections = len(fields.problems), [op] if kernel is op else [op, kernel]
    passing, launching = (kernel if name in kernel.nodes else op for name in ("pass", "grid"))
    passed, wide = _passed(passing["pass"], fields)
    unused = ", ".join(sorted(set(contract.arguments) - {setting.value for setting in passed.values()}))
    if unused and len(fields.problems) == before:
        cause, remedy = (
            f"the op accepts {unused}, which the kernel is never passed",
            "add it to `pass`, or remove it from `args`",
        )
        fields.error("unused", passing.position("pass"), cause, remedy, name=unused)

    constants, literals = {}, {}
    mappings = [fields.mapping(keys["constants"], "`constants`") for keys in sections]
    for name, node in {name: node for mapping in mappings for name, node in mapping.items.items()}.items():
        value = fields.value(node)
        if isinstance(node, Scalar) and isinstance(value, str):
            constants[name] = _expression(fields, node, f"`{name}`")
        else:
            literals[name] = Setting(value, node.at)
        if name in passed or name in contract.dtypes or name in contract.arguments:
            cause = f"`{name}` is also in `pass`, `args` or `dtypes`"
            fields.error("duplicate", node.at, cause, "rename one, or keep one", name=name)
        elif name in contract.covers[0] and value != name:
            cause = f"`{name}` is a size, and cannot have another value"
            fields.invalid(node.at, cause, f"write `{name}: {name}`", name=name)
    if not 1 <= len(grid := launching["grid"]) <= 3:
        remedy = "list one to three; quote those with a comma"
        fields.invalid(launching.position("grid"), f"the grid has {len(grid)} axes", remedy, name="grid")
    key = "source" if kernel["source"] or "source" in kernel.invalid else "kernel"
    named: Common = {"kernel": kernel[key], "kernel_at": kernel.position(key)}
    return OpSpec(
        **common | named,
        cpp=read_source(kernel, fields) if key == "source" else None,
        contract=contract,
        passed=passed,
        wide=wide,
        constants=constants,
        literals=literals,
        requires=tuple(setting for keys in sections for setting in keys["requires"]),
        grid=grid,
        rows=(OpRow({}, op.at, kernel=next(iter(op["kernels"] or [""]))),),
        label=label,
    )


def _passed(items: tuple[Node, ...], fields: Fields) -> tuple[dict[str, Setting], set[str]]:
    """The expression for each parameter, and the parameters whose expression ends in `:i64`."""
    passed: dict[str, Setting] = {}
    wide = set()
    for item in items:
        for key, node in item.items.items() if isinstance(item, Mapping) else [("", item)]:
            text = fields.text(node, "an item of `pass`")
            source = text.removesuffix(":i64")
            if (name := key or source) in passed:
                fields.error("duplicate", node.at, f"`pass` gives `{name}` twice", "keep one of the two", name=name)
            passed[name] = Setting(read_expression(source, node.at, None, fields), node.at)
            if source != text:
                wide.add(name)
    return passed, wide


# An op with `kernels` may give each its own `pass` and `grid`.
_SCHEMA = {
    "if": {"not": {"required": ["kernels"]}},
    "then": {
        "required": ["pass", "grid"],
        "if": {"required": ["source"]},
        "then": {"required": ["function", "block"]},
        "else": {"required": ["kernel"]},
    },
}
KIND = Kind("kernel", _KEYS, _read, under="ops", schema=_SCHEMA)
