"""Which launches of a kernel its variants serve whatever their shapes are, and which can still miss."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from build_farm.analysis.pairing import Member, members_of
from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Argument, Constant, Group, may_be_dynamic, parse_type
from build_farm.model.release import Contents
from build_farm.model.results import Coverage, PlannedVariant
from build_farm.model.values import value_key
from build_farm.model.variants import Kernel, Specialization


def common_to(alike: Sequence[Argument], *, keep: bool = True) -> Argument:
    """What all of these assume of one run-time argument, or nothing if not `keep`. It is for a tensor of any size."""
    first = alike[0]
    if isinstance(first, Group):
        columns = zip(*(item.items for item in alike if isinstance(item, Group)), strict=True)
        return Group(tuple(common_to(column, keep=keep) for column in columns), first.fields)
    if keep and all(map(_is_one, alike)):
        return first
    if any(map(_is_one, alike)):
        return "i32"
    if isinstance(first, Constant):
        return first
    types = [parse_type(item) for item in alike if isinstance(item, str)]
    is_aligned = keep and all(type_.aligned for type_ in types)
    return str(replace(types[0], aligned=is_aligned, size=types[0].size and "large"))


def _is_one(argument: Argument) -> bool:
    """The JIT compiles in an integer that equals 1."""
    return isinstance(argument, Constant) and type(argument.value) is int and argument.value == 1


def without_assumptions(kernel: Kernel, specialization: Specialization) -> Specialization:
    pairs = zip(kernel.parameters, specialization.arguments, strict=True)
    arguments = tuple(item if p.constexpr else common_to([item], keep=False) for p, item in pairs)
    return replace(specialization, arguments=arguments)


def by_config_and_types(kernel: Kernel, specializations: Sequence[Specialization]) -> list[list[int]]:
    """Group the indexes of those that differ only in what they assume."""
    groups: dict[str, list[int]] = {}
    for at, specialization in enumerate(specializations):
        groups.setdefault(without_assumptions(kernel, specialization).key, []).append(at)
    return list(groups.values())


def is_coverable(variant: PlannedVariant | Member) -> bool:
    """Whether launches are matched to it by their arguments. An op's are proved instead."""
    return (
        variant.origin.kind not in ("op", "objects", "source", "files", "capture")
        and not variant.origin.direct
        and not variant.specialization.program
    )


def coverage_by_kernel(variants: Iterable[PlannedVariant | Member]) -> dict[tuple[str, str, str], Coverage]:
    """The coverage of each entry, target and kernel function."""
    groups: dict[tuple[str, str, str], list[tuple[Kernel, Specialization]]] = {}
    for variant in filter(is_coverable, variants):
        key = (variant.origin.entry, variant.target.name, str(variant.kernel))
        groups.setdefault(key, []).append((variant.kernel, variant.specialization))
    return {key: coverage_of(groups[key]) for key in sorted(groups)}


def stored_coverage(contents: Contents) -> dict[tuple[str, str, str], Coverage]:
    members = members_of(contents)
    return coverage_by_kernel(
        member for member in members if member.built and isinstance(member.built.launch, TypedLaunch)
    )


def coverage_of(variants: Iterable[tuple[Kernel, Specialization]]) -> Coverage:
    """`variants` are of one kernel function, on one target."""
    general: dict[str, bool] = {}
    assumed: dict[str, dict[str, None]] = {}
    dynamic: dict[str, tuple[int, int]] = {}
    fixed: dict[str, None] = {}
    for kernel, built in variants:
        bare = without_assumptions(kernel, built)
        key = kernel.source + bare.key
        columns = zip(kernel.parameters, built.arguments, bare.arguments, strict=True)
        names = [p.name for p, item, least in columns if item != least]
        general[key] = general.get(key, False) or not names
        assumed.setdefault(key, {}).update(dict.fromkeys(names))
        for name, values in built.dynamic(kernel).items():
            low, high = dynamic.get(name, (values[0], values[-1]))
            dynamic[name] = (max(low, values[0]), min(high, values[-1]))
        fixed |= {p.name: None for p in kernel.parameters if p.constexpr and p.name not in dynamic}
    names = [name for key, is_general in general.items() if not is_general for name in assumed[key]]
    compiled_in = tuple(name for name in fixed if name not in dynamic)
    return Coverage(len(general), sum(general.values()), tuple(dict.fromkeys(names)), dynamic, compiled_in)


def dynamic_savings(kernel: Kernel, specializations: Sequence[Specialization]) -> dict[int, list[int]]:
    """Find the integer constexprs that at least double the variants.

    For each one's position, return the indexes of the variants that would be left if it were dynamic.
    """
    savings = {}
    for position in (at for at, parameter in enumerate(kernel.parameters) if parameter.constexpr):
        column = [item.arguments[position] for item in specializations]
        if all(map(may_be_dynamic, column)) and len(set(column)) > 3:
            others = ((it.arguments[:position], it.arguments[position + 1 :], it.options) for it in specializations)
            left = {value_key(rest): at for at, rest in enumerate(others)}
            if 2 * len(left) <= len(specializations):
                savings[position] = list(left.values())
    return savings
