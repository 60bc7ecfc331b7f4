"""A `kernel` entry, or a recording's lines, to the variants of a @jit function."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from build_farm.model.errors import Position, Problem, did_you_mean
from build_farm.model.manifest import KernelEntry, Row, Setting
from build_farm.model.targets import Target
from build_farm.model.variants import Kernel, Origin
from build_farm.toolchains.base import Binding, Bound
from build_farm.toolchains.common.table_checks import TableChecks
from build_farm.toolchains.flydsl.launches import BadSettingError, function_at, request_for
from build_farm.toolchains.flydsl.trace import can_fall_back, run_front_end

Settings = dict[str, Setting]


def expand(entry: KernelEntry, target: Target) -> list[Binding]:
    if target.backend != "hip":
        cause = f"`{entry.kernel}` is a FlyDSL function, and FlyDSL does not build for {target.name}"
        return [
            Binding(problems=(Problem(entry.kernel_at, cause, "give the entry only AMD `targets`", "unsupported"),))
        ]
    problems = {
        Problem(pin.config.at, "FlyDSL chooses its own winners", "remove `winners`", "unsupported")
        for pin in entry.winners
    }
    found: dict[str, tuple[Kernel, dict[str, Bound], TableChecks]] = {}

    def bound(settings: Settings, at: Position) -> tuple[Kernel, Bound] | None:
        values = {name: setting.value for name, setting in settings.items() if setting.value != "constexpr"}
        try:
            seen = run_front_end(request_for(function_at(entry.kernel, values), values))
        except BadSettingError as error:
            problems.add(Problem(settings[error.name].at if error.name in settings else at, str(error), error.remedy))
            return None
        return seen.kernel, Bound(
            seen.specialization, Origin(entry.name, seen.specialization.chosen(seen.kernel), entry.kind), at
        )

    for settings, row in _combinations(entry, target):
        if own := bound(settings, row.at):
            others = filter(
                None,
                (
                    bound(settings | other.settings, other.at)
                    for other in entry.fallbacks
                    if can_fall_back(own[1].specialization)
                ),
            )
            fallbacks = tuple(replace(b, origin=replace(b.origin, fallback=True)) for k, b in others if k == own[0])
            kernel, variant = own[0], replace(own[1], fallbacks=fallbacks)
            if kernel.source not in found:
                found[kernel.source] = kernel, {}, TableChecks(entry, kernel, target.name)
            _, variants, tables = found[kernel.source]
            variants.setdefault(variant.specialization.key, variant)
            tables.enter(row, settings)
            tables.gives(variant.specialization.key)
    known = {"target"}.union(*((*k.options, *(p.name for p in k.parameters)) for k, _, _ in found.values()))
    for name, setting in (item for rule in entry.excludes for item in rule.settings.items()):
        if found and name not in known:
            problems.add(
                Problem.of(
                    "unknown-key",
                    setting.at,
                    f"unknown key `{name}` in `exclude`",
                    did_you_mean(name, known),
                    name=name,
                )
            )
    if problems or not found:
        return [Binding(problems=tuple(problems))]
    return [Binding(kernel, tables.with_provenance(variants)) for kernel, variants, tables in found.values()]


def _combinations(entry: KernelEntry, target: Target) -> Iterator[tuple[Settings, Row]]:
    configs = [row for row in entry.configs if row.serves(target)]
    matrix = itertools.product(*entry.matrix.values())
    for signature, config, chosen in itertools.product(entry.signatures, configs, matrix):
        settings = signature.settings | config.settings | dict(zip(entry.matrix, chosen, strict=True))
        values = {name: setting.value for name, setting in settings.items()} | {"target": target.name}
        if not any(rule.matches(values) for rule in entry.excludes):
            yield settings, config
