"""From a manifest entry and its kernel to the entry's variants on one target."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from triton._C.libtriton import native_specialize_impl

from build_farm.model.arguments import Argument, BadTypeError, Constant, Group, leaves, parse_type
from build_farm.model.encoding import digest_of
from build_farm.model.errors import Code, NotImportableError, Position, Problem, did_you_mean
from build_farm.model.manifest import MAX_VARIANTS, KernelEntry, RecordedEntry, Row, Setting
from build_farm.model.targets import Target
from build_farm.model.values import Config, Value, agrees, element_of, show_value, value_key
from build_farm.model.variants import Origin, Specialization, Tuner, Winner
from build_farm.toolchains.base import Binding, Bound, grouped
from build_farm.toolchains.common.table_checks import TableChecks
from build_farm.toolchains.triton import constants, tools
from build_farm.toolchains.triton import settings as triton_settings
from build_farm.toolchains.triton.dynamic import DynamicConstexprs
from build_farm.toolchains.triton.dynamic.arithmetic import NotDynamicError
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import (
    RESERVED_OPTIONS,
    Decorated,
    all_options,
    backend_for,
    changed_options,
    describe,
    describe_tuner,
)

Settings = dict[str, Setting]


class Expander:
    def __init__(self, entry: KernelEntry, decorated: Decorated, identity: Identity, target: Target) -> None:
        self._entry = entry
        self._decorated = decorated
        self._identity = identity
        # The caller of `triton.compile` states the types, whatever the kernel declares.
        self._is_direct = isinstance(entry, RecordedEntry) and entry.direct
        self._target = target
        self._kernel = describe(decorated.jit, identity.digest, target)
        self._parameters = {parameter.name: parameter for parameter in decorated.jit.params}
        self._options = all_options()
        self._problems: set[Problem] = set()
        self._warnings: list[Problem] = []
        self._tables = TableChecks(entry, self._kernel, target.name)
        self._files: dict[str, str] = {}
        self._normalized: dict[str, Value] = {}
        self._gaps = set(identity.gaps)
        self._dynamic_names = {setting.value for setting in entry.dynamic}
        self._dynamic = DynamicConstexprs(self._dynamic_names, target)
        self._now = triton_settings.current(rescan=True)
        self._knobs = self._settings_of_entry()
        self._heuristics = tuple(
            sorted(p.name for p in self._kernel.parameters if p.constexpr and p.name in decorated.heuristics)
        )

    def expand(self) -> Binding:
        self._check_names()
        variants: dict[str, Bound] = {}
        groups: dict[str, dict[str, None]] = {}
        for signature, config, row, pre_hook, launch in self._combinations():
            settings, at = signature | config, row.at
            if self._is_excluded(settings):
                continue
            self._tables.enter(row, settings)
            fallbacks = [
                self._bounds(signature, config | other.settings, other.at, pre_hook) for other in self._entry.fallbacks
            ]
            for size, bound in enumerate(self._bounds(signature, config, at, pre_hook)):
                if fallbacks:
                    bound = replace(
                        bound, fallbacks=tuple(_as_fallback(by_size[size % len(by_size)]) for by_size in fallbacks)
                    )
                variants.setdefault(key := bound.specialization.key, bound)
                groups.setdefault(f"{launch} {size}", {})[key] = None
                self._tables.gives(key)
            if len(variants) > MAX_VARIANTS:
                self._note(
                    self._entry.at, f"the entry yields over {MAX_VARIANTS:,} variants", "shrink `matrix`", "over-limit"
                )
                break
        winners = self._winners([bound.specialization.settings(self._kernel) for bound in variants.values()])
        bounds = () if self._problems else self._tables.with_provenance(grouped(variants, groups.values()))
        binding = Binding(self._kernel, bounds, tuple(self._problems), self._identity.symbols, self._files, winners)
        binding = replace(binding, tuner=self._tuner())
        return replace(binding, warnings=(*self._tables.warnings, *self._warnings), gaps=tuple(sorted(self._gaps)))

    def _tuner(self) -> Tuner | None:
        if (tuner := self._decorated.autotuner) and len(tuner.configs) > 1:
            return describe_tuner(tuner)
        # A recording's copy of a kernel has no decorators, so only its lines tell what was tuned.
        entry, values = self._entry, dict[tuple[str, str], set[str]]()
        for row, tuning in zip(entry.configs, entry.tunings if isinstance(entry, RecordedEntry) else (), strict=False):
            for name, setting in row.settings.items() if tuning else ():
                values.setdefault((tuning, name), set()).add(value_key(setting.value))
        varied = {name for (_, name), seen in values.items() if len(seen) > 1}
        return Tuner((), tuple(sorted(varied | self._kernel.options.keys()))) if values else None

    def _settings_of_entry(self) -> dict[str, str]:
        """Those that `env`, `setup` and the kernel's imports have made, and then those that were recorded."""
        entry, knobs = self._entry, dict(self._now.by_backend[self._target.backend])
        for name, value in entry.knobs.items() if isinstance(entry, RecordedEntry) else ():
            if triton_settings.is_portable(value) or tools.installed_file(name, value):
                knobs |= {name: value} if triton_settings.applies(name, self._target.backend) else {}
            elif knobs.get(name) != value:
                cause = f"{self._kernel.name} was recorded with another `{name}` than the build has"
                remedy = tools.remedy_for(name)
                self._warnings.append(Problem.of("not-covered", entry.kernel_at, cause, remedy, name=name))
        if why := triton_settings.unsupported(knobs):
            self._note(entry.kernel_at, f"{self._kernel.name} cannot be built: {why}", "do not set it", "unsupported")
        return dict(sorted(knobs.items()))

    def _bounds(self, signature: Settings, config: Settings, at: Position, pre_hook: bool) -> list[Bound]:
        settings = signature | config
        arguments = tuple(self._argument(p, settings.get(p.name), at) for p in self._parameters.values())
        options = self._compiler_options(settings, at)
        origin = Origin(self._entry.name, self._shown(config), self._entry.kind, self._heuristics, pre_hook)
        origin = replace(origin, direct=self._is_direct)
        exact = [Specialization(sized, options, knobs=self._knobs) for sized in self._sized(arguments)]
        if not self._entry.dynamic or self._problems:
            return [Bound(specialization, origin, at) for specialization in exact]
        return [self._as_dynamic(Bound(specialization, origin, at), settings) for specialization in exact]

    def _as_dynamic(self, exact: Bound, given: Settings) -> Bound:
        source = Source.stored(self._decorated.jit, self._kernel, exact.specialization, self._files)
        try:
            specialization = self._dynamic.applied_to(source, self._dynamic_names - given.keys())
        except NotDynamicError as error:
            self._note(self._entry.dynamic[0].at, str(error), "remove it from `dynamic`", "unsupported")
            return exact
        names, origin = specialization.dynamic(self._kernel), exact.origin
        config = {name: value for name, value in origin.config.items() if name not in names}
        heuristics = tuple(name for name in origin.heuristics if name not in names)
        return Bound(specialization, replace(origin, config=config, heuristics=heuristics), exact.at)

    def _winners(self, built: list[Config]) -> tuple[Winner, ...]:
        if self._is_direct:  # They are those of the program's own tuner, which alone knows their names.
            return tuple(Winner(_values(pin.when), _values(pin.config)) for pin in self._entry.winners)
        winners, exists = [], {}
        for pin in self._entry.winners:
            when, config = ({n: self._value(s) for n, s in row.settings.items()} for row in (pin.when, pin.config))
            when = {name: self._tensor_as_dtype(name, value) for name, value in when.items()}
            config = {name: value for name, value in config.items() if name not in self._kernel.foreign_options}
            if (key := value_key(config)) not in exists:
                exists[key] = any(agrees(config, settings) for settings in built)
            if exists[key]:
                winners.append(Winner(when, config))
            elif built and self._entry.kind != "recording" and not self._problems:
                cause = f"this winner is not one of the entry's configs on {self._target.name}"
                self._note(pin.config.at, cause, "pin a config that is built")
            if self._decorated.autotuner is None and self._entry.kind != "recording":
                self._note(pin.config.at, f"{self._kernel.name} has no @autotune", "remove `winners`", "unused")
        return tuple(winners)

    def _tensor_as_dtype(self, name: str, value: Value) -> Value:
        """In `when`, a tensor is its bare element type, however the manifest spells it."""
        if name not in self._parameters or self._parameters[name].is_constexpr or not isinstance(value, str | dict):
            return value
        text = value.get("dtype", "") if isinstance(value, dict) else value.lstrip("*").partition(":")[0]
        return element_of(text) or value

    def _note(self, at: Position, cause: str, remedy: str, code: Code = "invalid-value", **fields: str) -> None:
        self._problems.add(self._tables.located(Problem.of(code, at, cause, remedy, **fields)))

    def _check_names(self) -> None:
        entry, kernel = self._entry, self._kernel.name
        for name, setting in (item for row in entry.signatures for item in row.settings.items()):
            if name in self._options and name not in self._parameters:
                remedy = "move it to `configs` or `matrix`"
                self._note(setting.at, f"`{name}` is a compiler option", remedy, "unknown-key", name=name)
            elif name not in self._parameters:
                cause = f"unknown argument `{name}`: {kernel} has no such parameter"
                self._note(setting.at, cause, did_you_mean(name, self._parameters), "unknown-key", name=name)
        known = {*self._parameters, *self._options}
        self._problems.update(self._tables.unknown_keys(known))
        rows = [(row.settings, known) for row in entry.configs if not row.table]
        rows += [({name: values[0] for name, values in entry.matrix.items()}, known)]
        rows += [(row.settings, known) for row in entry.fallbacks]
        for pin in () if self._is_direct else entry.winners:
            rows += [(pin.config.settings, known), (pin.when.settings, set(self._parameters))]
        rows += [(row.settings, {*known, "target"}) for row in entry.excludes]
        for settings, allowed in rows:
            for name in settings.keys() - allowed:
                if name in RESERVED_OPTIONS:
                    self._note(settings[name].at, f"the option `{name}` cannot be set here", "remove it", "unsupported")
                else:
                    cause = f"unknown key `{name}`: not a parameter of {kernel}, nor a compiler option"
                    self._note(settings[name].at, cause, did_you_mean(name, allowed), "unknown-key", name=name)

    def _combinations(self) -> Iterator[tuple[Settings, Settings, Row, bool, int | str]]:
        """The last item names the launch, which the configs that `@autotune` adds to one share."""
        for number, (types, config, row) in enumerate(self._entry.combinations(self._target)):
            for tuned, pre_hook in self._tuned(types | config, row.at):
                yield types, tuned | config, row, pre_hook, self._entry.launch_of(number)

    def _tuned(self, given: Settings, at: Position) -> list[tuple[Settings, bool]]:
        """What `@autotune` adds: each of its configs that agrees with the manifest, unless that sets all."""
        if self._decorated.autotuner is None:
            return [({}, False)]
        configs = [
            ({name: Setting(constants.encode(v), at) for name, v in c.all_kwargs().items()}, bool(c.pre_hook))
            for c in self._decorated.autotuner.configs
        ]
        tuned = {name for config, _ in configs for name in config if name in self._parameters}
        chosen = {name: value_key(given[name].value) for name in tuned & given.keys()}
        agreeing = [
            (config, pre_hook)
            for config, pre_hook in configs
            if all(value_key(config[name].value) == key for name, key in chosen.items() if name in config)
        ]
        if agreeing and self._entry.kind != "recording" and not (tuned and tuned <= given.keys()):
            return agreeing
        return [({}, any(pre_hook for _, pre_hook in agreeing or configs))]

    def _is_excluded(self, settings: Settings) -> bool:
        if not self._entry.excludes:
            return False
        values = self._kernel.options | {p.name: p.default.value for p in self._kernel.parameters if p.default}
        return self._entry.is_excluded(settings, self._target, values)

    def _shown(self, config: Settings) -> Config:
        return {
            name: self._option(name, item) if name == "extern_libs" else item.value
            for name, item in config.items()
            if name in self._kernel.options
            or (name in self._parameters and (self._parameters[name].is_constexpr or self._entry.kind != "recording"))
        }

    def _value(self, setting: Setting) -> Value:
        if not isinstance(setting.value, list | dict):
            return setting.value
        key = repr(setting.value)
        try:
            if key not in self._normalized:
                self._normalized[key] = constants.normalize(setting.value)
                self._gaps.update(identify(constants.decode(setting.value)).gaps)
        except NotImportableError as error:
            self._note(setting.at, str(error), error.remedy, error.code)
        return self._normalized.get(key)

    def _argument(self, parameter: Any, setting: Setting | None, at: Position) -> Argument:
        name = parameter.name
        if setting is None:
            return self._unset(parameter, at)
        if parameter.is_constexpr:
            return Constant(self._value(_unwrapped(setting)))
        try:
            argument = self._typed(setting.value, setting.at)
        except BadTypeError as error:
            self._note(setting.at, f"`{name}`: {error}", error.remedy)
            return Constant(None)
        if self._is_direct:
            return argument
        if isinstance(argument, Constant) and parameter.annotation_type and argument.value is not None:
            cause = f"`{name}` is annotated as {parameter.annotation_type}, so it is never a constant"
            self._note(setting.at, cause, f"write `{parameter.annotation_type}`")
        return self._as_declared(parameter, argument, setting.at) if isinstance(argument, str) else argument

    def _typed(self, value: Value, at: Position) -> Argument:
        if isinstance(value, str):
            if parse_type(value).kind == "opaque" or parse_type(value).values is not None:
                raise BadTypeError(value, "is not a type of Triton's", "write, say, `*bf16:16` or `i32`")
            return str(parse_type(value))
        if isinstance(value, list):
            return Group(tuple(self._typed(item, at) for item in value))
        if isinstance(value, dict) and value.keys() == {"constant"}:
            return Constant(self._value(_unwrapped(Setting(value, at))))
        if isinstance(value, dict) and value and value.keys().isdisjoint({"ref", "dtype", "float"}):
            return Group(tuple(self._typed(item, at) for item in value.values()), tuple(value))
        return Constant(self._value(Setting(value, at)))

    def _as_declared(self, parameter: Any, text: str, at: Position) -> str:
        """Apply annotations and `do_not_specialize` as the JIT does."""
        type_ = parse_type(text)
        if type_.kind == "pointer" and parameter.is_const:
            type_ = replace(type_, base=f"*k{type_.element}")
        if parameter.annotation_type not in ("", type_.base):
            cause = f"`{parameter.name}` is annotated as {parameter.annotation_type}, not {type_.base}"
            expected = parameter.annotation_type
            self._note(
                at, cause, f"did you mean `{expected}`?", "type-mismatch", name=parameter.name, expected=expected
            )
        if parameter.do_not_specialize or parameter.do_not_specialize_on_alignment:
            type_ = replace(type_, aligned=False)
        if parameter.do_not_specialize and type_.kind == "pointer":
            type_ = replace(type_, size="large")
        return str(type_)

    def _unset(self, parameter: Any, at: Position) -> Argument:
        name = parameter.name
        if parameter.is_constexpr:
            if name in self._dynamic_names:
                return Constant(1)  # A placeholder.
            if parameter.has_default and name not in self._heuristics:
                return Constant(constants.encode(parameter.default))
            why = ", which @heuristics sets only at launch" if name in self._heuristics else ""
            remedy = self._tables.remedy_for_missing(name) or f"give `{name}` a value in `configs` or `matrix`"
            self._note(at, f"missing constexpr `{name}`{why}", remedy, "missing-constexpr", name=name)
        elif parameter.annotation_type:
            return str(parameter.annotation_type)
        elif parameter.has_default:
            specialize = not parameter.do_not_specialize
            type_, _ = native_specialize_impl(backend_for(self._target), parameter.default, False, specialize, True)
            return (
                type_
                if type_ != "constexpr" and isinstance(type_, str)
                else Constant(constants.encode(parameter.default))
            )
        else:
            remedy = f'add it to `signature`, as in `{name}: i32` or `{name}: "*bf16:16"`'
            self._note(
                self._entry.signatures[0].at, f"missing argument `{name}`", remedy, "missing-argument", name=name
            )
        return Constant(None)

    def _compiler_options(self, settings: Settings, at: Position) -> Config:
        defaults = self._kernel.options
        given = {
            name: self._option(name, item)
            for name, item in settings.items()
            if name in defaults and _unwrapped(item) is item
        }
        options = changed_options(self._now.with_options(given), defaults)
        try:
            backend_for(self._target).parse_options({k: v for k, v in options.items() if k != "extern_libs"})
        except Exception as error:
            self._note(at, f"Triton refuses these options: {error}", "change them, or exclude the target")
        return options

    def _option(self, name: str, setting: Setting) -> Value:
        value, default = setting.value, self._kernel.options[name]
        if name == "extern_libs" and value is not None:
            return self._extern_libs(setting)
        if type(default) is bool and type(value) is int and value in (0, 1):
            return value
        if type(default) in (bool, int, str) and value is not None and type(value) is not type(default):
            cause = f"the option `{name}` cannot be {show_value(value)}"
            self._note(setting.at, cause, f"give a value like its default, {show_value(default)}")
            return None
        return self._value(setting)

    def _extern_libs(self, setting: Setting) -> Value:
        try:
            digests = {path: digest_of(Path(path).read_bytes()) for path in setting.value.values()}
        except (AttributeError, TypeError, OSError) as error:
            remedy = "map each library's name to a file, relative to the manifest"
            self._note(setting.at, f"`extern_libs` cannot be read: {error}", remedy, "unreadable")
            return None
        self._files |= {digest: str(Path(path).absolute()) for path, digest in digests.items()}
        return {name: {"file": digests[path]} for name, path in setting.value.items()} or None

    def _sized(self, arguments: tuple[Argument, ...]) -> list[tuple[Argument, ...]]:
        """On AMD, pointers that state no size class are built all small, and all large."""
        if self._target.backend == "cuda":
            return [_with_size(arguments, None)]
        types = (parse_type(leaf) for _, leaf in leaves(arguments) if isinstance(leaf, str))
        if any(type_.kind == "pointer" and type_.size is None for type_ in types):
            return [_with_size(arguments, "small"), _with_size(arguments, "large")]
        return [arguments]


def _unwrapped(setting: Setting) -> Setting:
    """`{constant: v}` is the value v, and never a type or a compiler option."""
    wrapped = isinstance(setting.value, dict) and setting.value.keys() == {"constant"}
    return Setting(setting.value["constant"], setting.at) if wrapped else setting


def _values(row: Row) -> Config:
    return {name: setting.value for name, setting in row.settings.items()}


def _as_fallback(bound: Bound) -> Bound:
    return replace(bound, origin=replace(bound.origin, fallback=True))


def _with_size(arguments: tuple[Argument, ...], size: str | None) -> tuple[Argument, ...]:
    """Give `size` to the pointers that have none; None takes it from all."""

    def sized(argument: Argument) -> Argument:
        if isinstance(argument, Group):
            return Group(_with_size(argument.items, size), argument.fields)
        if isinstance(argument, str) and (type_ := parse_type(argument)).kind == "pointer":
            return str(replace(type_, size=size and (type_.size or size)))
        return argument

    return tuple(map(sized, arguments))
