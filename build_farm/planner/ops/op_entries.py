"""Expands each op into entries: one for each target, signature and set of constants."""

from collections.abc import Sequence

from msgspec.structs import replace

from build_farm.manifest.outlines import check_variant_count
from build_farm.model.arguments import ALIGNMENT
from build_farm.model.errors import Problem
from build_farm.model.manifest import PLACEHOLDER, Manifest, OpEntry, OpRow, OpSpec, Row, Setting
from build_farm.model.ops import Bucket, Case, Op, element_on, variables_of
from build_farm.model.values import Config, value_key
from build_farm.planner.ops.call_coverage import Coverage, Reached


def expand_ops(manifests: Sequence[Manifest], problems: list[Problem]) -> list[Manifest]:
    """Replace each manifest's ops with entries. Raises ManifestError only if that makes too many variants."""
    expanded = [
        replace(manifest, entries=sum((_expand(op, problems) for op in manifest.ops), manifest.entries), ops=())
        for manifest in manifests
    ]
    check_variant_count(expanded, problems)
    return expanded


def _expand(spec: OpSpec, problems: list[Problem]) -> tuple[OpEntry, ...]:
    entries = []
    for target in spec.targets:
        coverage = Coverage(spec, target)
        if uncovered := coverage.walk():
            problems += uncovered
            return ()
        entries += _entries(spec, coverage)
    return tuple(entries)


def _entries(spec: OpSpec, coverage: Coverage) -> list[OpEntry]:
    read, literals = spec.names_read(), {name: setting.value for name, setting in spec.literals.items()}
    # A row's key that is passed under its own name is a run-time argument, and is not compiled in.
    taken = {*spec.constants, *literals, *(name for name in coverage.numbers if spec.passed[name].value == name)}
    # For each entry: its number, its signature, its constants and its configs.
    groups: dict[str, tuple[int, Config, Config, dict[OpRow, Row]]] = {}
    buckets = {value_key((row.rank, row.bounds)): (row, list[Case]()) for row in coverage.chosen}
    # C++ has no type inference from tensors, so `function` may name a dtype variable.
    filling = set(PLACEHOLDER.findall(spec.cpp.function.value)) if spec.cpp else set()
    for reached in coverage.reached.values():
        row, variables = reached.row, variables_of(spec.contract, reached.choices, coverage.target.name)
        constants = reached.constants | {name: variables[name] for name in sorted(filling & variables.keys())}
        types = {name: _type_of(name, spec, reached, coverage) for name in spec.passed}
        number, _, _, configs = groups.setdefault(value_key((types, constants)), (len(groups), types, constants, {}))
        configs[row] = Row({name: it for name, it in row.settings.items() if name not in taken}, row.at, row.table)
        config = {name: value for name, value in (row.values | literals).items() if name in read}
        case = Case(reached.choices, row.name, config, reached.constants, reached.large, number)
        buckets[value_key((row.rank, row.bounds))][1].append(case)
    ordered = sorted(buckets.values(), key=lambda pair: pair[0].rank, reverse=True)
    op = Op(
        spec.name,
        spec.contract,
        {name: setting.value for name, setting in spec.passed.items()},
        tuple((name, setting.value) for name, setting in spec.constants.items()),
        tuple(setting.value for setting in spec.grid),
        tuple(Bucket(row.bounds, tuple(cases)) for row, cases in ordered),
        spec.label,
        len({row.kernel for row in coverage.chosen}),
    )
    common = {name: getattr(spec, name) for name in spec.__struct_fields__ if name in OpEntry.__struct_fields__}
    common["targets"] = (coverage.target,)
    at = min((setting.at for setting in spec.passed.values()), default=spec.at)
    return [
        OpEntry(
            **common,
            signatures=(Row({name: Setting(type_, spec.passed[name].at) for name, type_ in types.items()}, at),),
            configs=tuple(configs.values()),
            matrix={name: (setting,) for name, setting in spec.literals.items()}
            | {name: (Setting(value, spec.constants.get(name, spec).at),) for name, value in constants.items()},
            op=op,
        )
        for _, types, constants, configs in groups.values()
    ]


def _type_of(parameter: str, spec: OpSpec, reached: Reached, coverage: Coverage) -> str | None:
    """The most specialized type that is true of every call."""
    if parameter in coverage.numbers:
        least, greatest, factor = coverage.numbers[parameter]
        if factor is None:
            return "fp32"
        base = "i32" if parameter not in spec.wide and -(2**31) <= least <= greatest < 2**31 else "i64"
        return base if factor % ALIGNMENT else f"{base}:16"
    source = spec.passed[parameter].value
    if (tensor := spec.contract.tensors.get(source)) is None:
        return "fp32"
    if not reached.choices.get(source, True):
        return None
    element = element_on(str(reached.choices.get(tensor.dtype, tensor.dtype)), coverage.target.name)
    return f"*{element}{'' if tensor.unaligned else ':16'}:{'large' if reached.large else 'small'}"
