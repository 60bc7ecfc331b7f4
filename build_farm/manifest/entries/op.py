"""An item of `ops`, and the entries that follow from it: one for each target, signature and set of constants."""

import re
from collections.abc import Mapping as Keys

from msgspec.structs import asdict, replace

from build_farm.analysis.intervals import Interval
from build_farm.manifest.document import Mapping, Node, Scalar
from build_farm.manifest.entries.kernel import Defaults, read_env, read_limits
from build_farm.manifest.entries.op_contract import read_contract, read_expression
from build_farm.manifest.fields import Fields, is_absent
from build_farm.manifest.tables import read_tables
from build_farm.model.arguments import ALIGNMENT
from build_farm.model.errors import listing
from build_farm.model.manifest import Entry, KernelEntry, OpEntry, Row, Setting
from build_farm.model.ops import Bucket, Case, Op, element_on
from build_farm.model.targets import Target
from build_farm.model.values import Value, value_key
from build_farm.planner.ops.call_coverage import Coverage, Reached, Written
from build_farm.planner.ops.rules import Rule, rule_of

_REQUIRED = ("name", "kernel", "args", "writes", "shapes", "pass", "grid")
_KEYS = (*_REQUIRED, "dtypes", "constants", "requires", "tables", "targets", "limits", "env")


def read_op(node: Node, defaults: Defaults, fields: Fields) -> tuple[Entry, list[Entry]]:
    """The op as an entry with nothing to build, and what there is to build of it."""
    before = len(fields.problems)
    keys = fields.record(node, "an op", _KEYS, required=_REQUIRED)
    targets = defaults.table.select(keys["targets"]) if "targets" in keys else defaults.targets
    if not targets and len(fields.problems) == before:
        fields.note(node.at, "the op has no targets", "add `targets: [gfx942]` here or at the top level")
    name = fields.name(keys.get("name")) or ""
    if name and not re.fullmatch(r"[A-Za-z]\w*", name):
        fields.note(keys["name"].at, f"`{name}` cannot name a torch op", "use letters, digits and `_`")
    blank = KernelEntry(
        name=name,
        at=node.at,
        kernel=fields.text(keys.get("kernel"), "`kernel`") or "",
        kernel_at=keys.get("kernel", node).at,
        signatures=(),
        configs=(),
        matrix={},
        excludes=(),
        targets=targets or (),
        limits=defaults.limits | read_limits(keys.get("limits"), fields),
        env=defaults.env | read_env(keys.get("env"), fields),
        setup=defaults.setup,
    )
    if any(is_absent(keys.get(key)) for key in _REQUIRED) or not fields.is_place(blank.kernel, blank.kernel_at):
        return blank, []
    op = _written(blank, keys, fields)
    rules = [Rule(Row({}, node.at))]
    if "tables" in keys:
        listed = [target.name for target in blank.targets]
        tuned = read_tables(keys["tables"], name, listed, defaults.folder, fields, read=op.names_read())
        rules = [rule_of(item, op.contract, fields) for item in tuned]
    # Walking a contract that could not be read would only echo that.
    if len(fields.problems) > before:
        return blank, []
    entries = []
    for target in blank.targets:
        coverage = Coverage(op, target, fields)
        coverage.walk([rule for rule in rules if rule.row.serves(target)])
        if len(fields.problems) > before:
            return blank, []
        entries += _entries(replace(blank, targets=(target,)), op, coverage)
    return blank, entries


def _written(entry: Entry, keys: Keys[str, Node], fields: Fields) -> Written:
    def expression(node: Node) -> Setting:
        return Setting(read_expression(fields.text(node, "an expression") or "", node.at, None, fields), node.at)

    before = len(fields.problems)
    contract = read_contract(keys, fields)
    passed, wide = _passed(keys["pass"], fields)
    unused = set(contract.arguments) - {setting.value for setting in passed.values()}
    if unused and len(fields.problems) == before:
        cause = f"the op accepts {listing(sorted(unused))}, which the kernel is never passed"
        fields.note(keys["pass"].at, cause, "add that to `pass`, or remove it from `args`")

    constants, literals = {}, {}
    for name, node in fields.mapping(keys.get("constants"), "`constants`").items.items():
        value = fields.value(node)
        if isinstance(node, Scalar) and isinstance(value, str):
            constants[name] = expression(node)
        else:
            literals[name] = Setting(value, node.at)
        if name in passed or name in contract.dtypes or name in contract.arguments:
            fields.note(node.at, f"`{name}` is also in `pass`, `args` or `dtypes`", "rename one, or keep one")
        elif name in contract.covers[0] and value != name:
            fields.note(node.at, f"`{name}` is a size, and cannot have another value", f"write `{name}: {name}`")
    grid = tuple(map(expression, fields.several(keys["grid"])))
    if not 1 <= len(grid) <= 3:
        fields.note(keys["grid"].at, f"the grid has {len(grid)} axes", "list one to three; quote those with a comma")
    requires = tuple(map(expression, fields.several(keys.get("requires"))))
    return Written(entry.name, entry.at, contract, passed, wide, constants, literals, requires, grid)


def _passed(node: Node, fields: Fields) -> tuple[dict[str, Setting], set[str]]:
    passed: dict[str, Setting] = {}
    wide = set()
    for item in fields.several(node):
        for key, value in item.items.items() if isinstance(item, Mapping) else [("", item)]:
            text = fields.text(value, "an item of `pass`") or ""
            source = text.removesuffix(":i64")
            if (name := key or source) in passed:
                fields.note(value.at, f"`pass` gives `{name}` twice", "keep one of the two")
            passed[name] = Setting(read_expression(source, value.at, None, fields), value.at)
            wide.update([name] if source != text else [])
    return passed, wide


def _entries(blank: KernelEntry, op: Written, coverage: Coverage) -> list[Entry]:
    read, literals = op.names_read(), {name: setting.value for name, setting in op.literals.items()}
    # A row's key that is passed under its own name is a run-time argument, and is not compiled in.
    taken = {*op.constants, *literals, *(name for name in coverage.numbers if op.passed[name].value == name)}
    entries: dict[str, tuple[int, KernelEntry, dict[Rule, Row]]] = {}
    buckets: dict[str, tuple[Rule, list[Case]]] = {}
    for reached in coverage.reached.values():
        rule, types = reached.rule, _signature(op, reached, coverage.numbers, blank.targets[0])
        if (key := value_key((types, reached.constants))) not in entries:
            entries[key] = len(entries), _entry(blank, op, types, reached), {}
        number, _, rows = entries[key]
        own = {name: setting for name, setting in rule.row.settings.items() if name not in taken}
        rows[rule] = Row(own, rule.row.at, rule.row.table)
        config = {name: value for name, value in (rule.values | literals).items() if name in read}
        case = Case(reached.choices, rule.name, config, reached.constants, reached.large, number)
        buckets.setdefault(value_key((rule.rank, rule.bounds)), (rule, []))[1].append(case)
    ordered = sorted(buckets.values(), key=lambda pair: pair[0].rank, reverse=True)
    whole = Op(
        op.name,
        op.contract,
        {name: setting.value for name, setting in op.passed.items()},
        tuple((name, setting.value) for name, setting in op.constants.items()),
        tuple(setting.value for setting in op.grid),
        tuple(Bucket(rule.bounds, tuple(cases)) for rule, cases in ordered),
    )
    return [
        OpEntry(**asdict(replace(entry, configs=tuple(rows.values()))), op=whole) for _, entry, rows in entries.values()
    ]


def _entry(blank: KernelEntry, op: Written, types: dict[str, Value], reached: Reached) -> KernelEntry:
    signature = {name: Setting(type_, op.passed[name].at) for name, type_ in types.items()}
    constants = op.literals | {name: Setting(value, op.constants[name].at) for name, value in reached.constants.items()}
    at = min((setting.at for setting in op.passed.values()), default=op.at)
    return replace(blank, signatures=(Row(signature, at),), matrix={name: (it,) for name, it in constants.items()})


def _signature(op: Written, reached: Reached, numbers: Keys[str, Interval], target: Target) -> dict[str, Value]:
    """Types that assume all that holds of every call, and no more."""

    def type_of(parameter: str, source: str) -> str | None:
        if parameter in numbers:
            least, greatest, factor = numbers[parameter]
            if factor is None:
                return "fp32"
            is_narrow = parameter not in op.wide and -(2**31) <= least <= greatest < 2**31
            return ("i32" if is_narrow else "i64") + ":16" * (factor % ALIGNMENT == 0)
        if (tensor := op.contract.tensors.get(source)) is None:
            return "fp32"
        if not reached.choices.get(source, True):
            return None
        element = element_on(str(reached.choices.get(tensor.dtype, tensor.dtype)), target.name)
        return f"*{element}{':16' * (not tensor.unaligned)}:{'large' if reached.large else 'small'}"

    return {name: type_of(name, setting.value) for name, setting in op.passed.items()}
