"""Expands a `kernel` entry, or a recording's lines, to the variants of a @jit function."""

from build_farm.model.errors import Position, Problem, did_you_mean
from build_farm.model.manifest import KernelEntry, RecordedEntry, Setting
from build_farm.model.targets import Target
from build_farm.model.variants import Kernel, Origin
from build_farm.toolchains.base import Binding, Bound, grouped
from build_farm.toolchains.common.table_checks import TableChecks
from build_farm.toolchains.flydsl.launches import BadSettingError, function_at, request_for
from build_farm.toolchains.flydsl.settings import Variables, unsupported
from build_farm.toolchains.flydsl.trace import TracedLaunch, run_front_end


def expand(entry: KernelEntry, target: Target) -> list[Binding]:
    if target.backend != "hip":
        cause = f"`{entry.kernel}` is a FlyDSL function, and FlyDSL does not build for {target.name}"
        remedy = "give the entry only AMD `targets`"
        return [Binding(problems=(Problem.of("unsupported", entry.kernel_at, cause, remedy, target=target.name),))]
    # Those that `env`, `setup` and the function's imports have made, and then those that were recorded.
    variables = Variables(target.name)
    knobs = variables.for_target(variables.current() | (entry.knobs if isinstance(entry, RecordedEntry) else {}))
    if why := unsupported(knobs):
        cause = f"`{entry.kernel}` cannot be built: {why}"
        return [Binding(problems=(Problem.of("unsupported", entry.kernel_at, cause, "do not set it"),))]
    cause = "FlyDSL chooses its own winners"
    problems = {
        Problem.of("unsupported", p.config.at, cause, "remove `winners`", name="winners") for p in entry.winners
    }
    # A factory may make different functions for different configs.
    kernels: dict[str, tuple[Kernel, dict[str, Bound], TableChecks]] = {}

    def run(settings: dict[str, Setting], at: Position) -> TracedLaunch | None:
        values = {name: setting.value for name, setting in settings.items() if setting.value != "constexpr"}
        try:
            with variables.applied(knobs):  # A factory may read them too.
                return run_front_end(request_for(function_at(entry.kernel, values), values), variables, knobs)
        except BadSettingError as error:
            at = settings[error.name].at if error.name in settings else at
            problems.add(Problem.of(error.code, at, str(error), error.remedy, name=error.name))
            return None

    def bound(launch: TracedLaunch, at: Position, *fallbacks: Bound, is_fallback: bool = False) -> Bound:
        origin = Origin(entry.name, launch.specialization.chosen(launch.kernel), entry.kind, fallback=is_fallback)
        return Bound(launch.specialization, origin, at, fallbacks=fallbacks)

    groups: dict[str, dict[int | str, set[str]]] = {}
    for number, (signature, config, row) in enumerate(entry.combinations(target)):
        settings = signature | config
        if entry.is_excluded(settings, target) or not (launch := run(settings, row.at)):
            continue
        kernel, key = launch.kernel, launch.specialization.key
        others = ((run(settings | o.settings, o.at), o.at) for o in entry.fallbacks if launch.can_fall_back)
        fallbacks = [bound(other, at, is_fallback=True) for other, at in others if other and other.kernel == kernel]
        if kernel.source not in kernels:
            kernels[kernel.source] = kernel, {}, TableChecks(entry, kernel, target.name)
        _, variants, tables = kernels[kernel.source]
        variants.setdefault(key, bound(launch, row.at, *fallbacks))
        groups.setdefault(kernel.source, {}).setdefault(entry.launch_of(number), set()).add(key)
        tables.enter(row, settings)
        tables.gives(key)
    known = {"target"}.union(*((*k.options, *(p.name for p in k.parameters)) for k, _, _ in kernels.values()))
    for name, setting in (item for rule in entry.excludes for item in rule.settings.items()):
        if kernels and name not in known:
            cause = f"unknown key `{name}` in `exclude`"
            problems.add(Problem.of("unknown-key", setting.at, cause, did_you_mean(name, known), name=name))
    if problems or not kernels:
        return [Binding(problems=tuple(problems))]
    return [
        Binding(kernel, tables.with_provenance(grouped(variants, groups[kernel.source].values())))
        for kernel, variants, tables in kernels.values()
    ]
