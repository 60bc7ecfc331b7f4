"""An item of `ops`: a kernel that is called by shape. The planner expands it into entries."""

import re

from msgspec.structs import replace

from build_farm.manifest.entries.common import CONFIG, INHERITED, Common, Kind, place_key
from build_farm.manifest.fields import Fields, Mapping, Node, Scalar
from build_farm.manifest.keys import TEXT, Key, Section, Type, list_of, text_where
from build_farm.manifest.op_contract import CONTRACT_KEYS, read_contract, read_expression
from build_farm.manifest.tables.configs import read_tables
from build_farm.manifest.tables.op_rows import op_row
from build_farm.manifest.tables.sources import TABLES
from build_farm.model.manifest import OpRow, OpSpec, Setting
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
_KEYS = {
    "name": Key("What `release.op` takes.", _NAME, required=True),
    "kernel": place_key("The kernel that computes it"),
    **CONTRACT_KEYS,
    "pass": Key("What each of the kernel's parameters gets.", _PASSED, required=True),
    "grid": Key("An expression, or a list of up to three.", _AXES, required=True),
    "constants": Key("Constexprs and compiler options. Text is an expression.", Type(CONFIG.schema)),
    "requires": Key("Conditions that a config must meet for a shape.", list_of(Type(TEXT.schema, _expression))),
    "tables": TABLES,
    **INHERITED,
}


def _read(keys: Section, common: Common, fields: Fields) -> list[OpSpec]:
    if not all(keys[name] or name not in keys.invalid for name, key in _KEYS.items() if key.required):
        return []
    before = len(fields.problems)
    contract = read_contract(keys, fields)
    passed, wide = _passed(keys["pass"], fields)
    unused = ", ".join(sorted(set(contract.arguments) - {setting.value for setting in passed.values()}))
    if unused and len(fields.problems) == before:
        cause = f"the op accepts {unused}, which the kernel is never passed"
        fields.error("unused", keys.position("pass"), cause, "add it to `pass`, or remove it from `args`", name=unused)

    constants, literals = {}, {}
    for name, node in fields.mapping(keys["constants"], "`constants`").items.items():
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
    if not 1 <= len(keys["grid"]) <= 3:
        remedy = "list one to three; quote those with a comma"
        fields.invalid(keys.position("grid"), f"the grid has {len(keys['grid'])} axes", remedy, name="grid")
    op = OpSpec(
        **common,
        contract=contract,
        passed=passed,
        wide=wide,
        constants=constants,
        literals=literals,
        requires=keys["requires"],
        grid=keys["grid"],
        rows=(OpRow({}, keys.at),),
    )
    if "tables" in keys.nodes:
        tuned = read_tables(keys, op.targets, fields, needed=op.names_read())
        op = replace(op, rows=tuple(op_row(item, contract, fields) for item in tuned))
    # Expanding an invalid op would only repeat its errors.
    return [] if keys.invalid or len(fields.problems) > before else [op]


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


KIND = Kind("kernel", _KEYS, _read, under="ops")
