"""From an entry with a C++ source to its variants on one target. No compiler runs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product

import msgspec
from msgspec.structs import replace

from build_farm.model.arguments import Argument, Constant, parse_type
from build_farm.model.cpp_names import without_template_arguments
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import Code, Position, Problem, did_you_mean
from build_farm.model.manifest import PLACEHOLDER, KernelEntry, OpEntry, Setting
from build_farm.model.shapes.expressions import parse_formula
from build_farm.model.targets import Target
from build_farm.model.values import Config, show_config
from build_farm.model.variants import Kernel, Origin, Parameter, Specialization
from build_farm.toolchains.base import Binding, Bound
from build_farm.toolchains.common.table_checks import TableChecks
from build_farm.toolchains.cpp.declarations import code_in, parameter_names
from build_farm.toolchains.cpp.includes import Includes, Place, header_names, place_of
from build_farm.toolchains.cpp.unit import Source, spelled

_OPTIONS: Config = {"block": None, "dynamic_lds_bytes": 0}
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Each costs a search for a hint.
_MAX_UNUSED = 20

Settings = dict[str, Setting]


class Expander:
    def __init__(
        self, entry: KernelEntry, target: Target, toolchain: str, folders: Sequence[Place], implicit: Iterable[str]
    ) -> None:
        """`folders` and `implicit` are the toolchain's headers. Raises OSError if a source cannot be read."""
        assert entry.cpp is not None
        self._entry, self._cpp, self._target = entry, entry.cpp, target
        self._problems: set[Problem] = set()
        self._filling = set(PLACEHOLDER.findall(entry.cpp.function.value))
        rows = [row.settings for row in (*entry.configs, *entry.fallbacks) if row.serves(target)]
        rows += [{name: setting} for name, settings in entry.matrix.items() for setting in settings]
        self._keys = dict(sorted({name: it.at for row in reversed(rows) for name, it in row.items()}.items()))

        main, flags = place_of(entry.kernel), tuple(flag.value for flag in entry.cpp.flags[target.backend])
        searched = [*map(place_of, entry.cpp.include), *folders]
        hints = header_names({*flags, *(it.value for row in rows for it in row.values() if isinstance(it.value, str))})
        self._includes = includes = Includes(main, searched, implicit, hints)
        self._texts = {name: text.decode(errors="replace") for name, text in includes.texts.items()}
        name = without_template_arguments(entry.cpp.function.value).strip()
        self._source = source = Source(
            main.name,
            entry.cpp.function.value,
            tuple(folder.name for folder in searched if folder.name),
            flags,
            tuple(hints),
            includes.digest,
            includes.system_digest,
            tuple(self._keys),
            parameter_names(name.rpartition("::")[2], self._texts.values()),
            _written(entry),
        )
        # Only an op says what it passes. Otherwise the compiler tells, in the variant's launch.
        self._passed = (source.names or ()) if isinstance(entry, OpEntry) else ()
        parameters = (*map(Parameter, self._passed), *(Parameter(key, constexpr=True) for key in self._keys))
        identity = fingerprint(source.digest, source.file, source.function, source.include, flags, parameters)
        self._kernel = Kernel(toolchain, os.path.normpath(entry.kernel), name, identity, parameters, _OPTIONS)
        self._tables = TableChecks(entry, self._kernel, target.name)

    def expand(self) -> Binding:
        self._check_names()
        variants: dict[str, Bound] = {}
        for types, config, row in self._entry.combinations(self._target):
            if not self._entry.is_excluded(config, self._target):
                self._tables.enter(row, config)
                bound = self._bound(types, config, row.at)
                others = (self._bound(types, config | other.settings, other.at) for other in self._entry.fallbacks)
                fallbacks = tuple(replace(it, origin=replace(it.origin, fallback=True)) for it in others)
                variants.setdefault(key := bound.specialization.key, replace(bound, fallbacks=fallbacks))
                self._tables.gives(key)
        return Binding(
            self._kernel,
            () if self._problems else self._tables.with_provenance(variants),
            tuple(self._problems),
            # The system's headers key the build cache, and are no part of the release.
            symbols=(self._source.system_digest, *self._source.written),
            files=self._includes.paths,
            warnings=tuple(self._unused_keys()),
            context=msgspec.to_builtins(self._source),
        )

    def unsupported(self, remedies: Mapping[str, str]) -> Iterator[Problem]:
        """Report each place in the sources that matches one of these patterns."""
        for (name, text), (pattern, remedy) in product(self._texts.items(), remedies.items()):
            code = code_in(text) if re.search(pattern, text) else ""
            for match in re.finditer(pattern, code):
                at = Position(self._includes.paths[name], code.count("\n", 0, match.start()) + 1)
                yield Problem.of("unsupported", at, f"`{match[0]}` is unsupported", remedy, name=match[0])

    def _note(self, code: Code, at: Position, cause: str, remedy: str, **fields: str) -> None:
        self._problems.add(self._tables.located(Problem.of(code, at, cause, remedy, **fields)))

    def _check_names(self) -> None:
        function, kernel = self._cpp.function, self._kernel.name
        for name, at in self._keys.items():
            if name in _OPTIONS:
                remedy = f"set `{name}` in the entry, as an expression of other keys"
                self._note("unsupported", at, f"a config cannot set `{name}`", remedy, name=name)
            elif not _IDENTIFIER.fullmatch(name):
                remedy = "use letters, digits and `_`; for a table's column, `rename` or `ignore` it"
                self._note("invalid-value", at, f"`{name}` is not a valid name for a macro", remedy, name=name)
        for name in self._filling - self._keys.keys():
            remedy = did_you_mean(name, self._keys, f"give `{name}` a value in `configs` or `matrix`")
            self._note("missing-constexpr", function.at, f"unknown placeholder `{{{name}}}`", remedy, name=name)
        # A key that only another target's table has is known too.
        known = {"target", *self._keys, *(name for row in self._entry.configs for name in row.settings)}
        for name, setting in (item for rule in self._entry.excludes for item in rule.settings.items()):
            if name not in known:
                cause = f"unknown key `{name}` in `exclude`"
                self._note("unknown-key", setting.at, cause, did_you_mean(name, known), name=name)
        if not isinstance(self._entry, OpEntry):
            return
        if self._source.names is None:
            cause = f"cannot read the names of the parameters of `{kernel}` in {self._entry.kernel}"
            remedy = f"declare one `__global__ void {kernel}(…)`, and name each parameter with no macro or `#if`"
            self._note("not-found", function.at, cause, remedy, name=kernel)
            return
        signature = self._entry.signatures[0]
        for name in signature.settings.keys() - self._passed:
            cause = f"unknown argument `{name}`: {kernel} has no such parameter"
            self._note("unknown-key", signature.settings[name].at, cause, did_you_mean(name, self._passed), name=name)
        for name in set(self._passed) - signature.settings.keys():
            self._note("missing-argument", signature.at, f"missing argument `{name}`", "add it to `pass`", name=name)

    def _bound(self, types: Settings, settings: Settings, at: Position) -> Bound:
        config = {name: setting.value for name, setting in settings.items()}
        for name, setting in settings.items():
            try:
                if setting.value is not None:
                    spelled(setting.value, self._target.backend)
            except ValueError as error:
                remedy = "write a number, a boolean, or one line of C++ with no comment"
                self._note("invalid-value", setting.at, f"`{name}` cannot be {error} in C++", remedy, name=name)
        for name in (name for name in self._filling & self._keys.keys() if config.get(name) is None):
            cause, remedy = f"`function` needs `{name}`, which this config does not set", f"give `{name}` a value"
            self._note("missing-constexpr", at, cause, remedy, name=name)
        options = {
            "block": [self._size(axis, config, least=1) for axis in self._cpp.block],
            "dynamic_lds_bytes": self._size(self._cpp.dynamic_lds_bytes, config, least=0),
        }
        arguments = [_argument(types.get(name)) for name in self._passed]
        arguments += [Constant(config.get(name)) for name in self._keys]
        specialization = Specialization(tuple(arguments), {name: value for name, value in options.items() if value})
        return Bound(specialization, Origin(self._entry.name, config, self._entry.kind), at)

    def _size(self, setting: Setting, config: Config, least: int) -> int:
        formula, names = parse_formula(setting.value)
        values = {"wave_size": self._target.wave_size} | {name: config[name] for name in names & config.keys()}
        for name in names - values.keys():
            remedy = did_you_mean(name, {*self._keys, "wave_size"} - {name}, "set it in every config")
            self._note("not-found", setting.at, f"unknown name `{name}` in `{setting.value}`", remedy, name=name)
            return least
        try:
            size = formula(values) if all(isinstance(value, int | float) for value in values.values()) else None
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            size = None
        if type(size) is int and least <= size < 2**31:
            return size
        where = show_config({name: values[name] for name in sorted(names)})
        cause = f"`{setting.value}` is not an integer from {least} to 2^31 - 1{where and f' at {where}'}"
        self._note("invalid-value", setting.at, cause, "change the expression, or the config", value=setting.value)
        return least

    @cached_property
    def _words(self) -> set[str]:
        return {word for text in (self._source.function, *self._texts.values()) for word in _IDENTIFIER.findall(text)}

    def _unused_keys(self) -> Iterator[Problem]:
        """Warn of keys that nothing uses. A misspelled macro would compile, with the source's default."""
        settings = (
            *self._cpp.block,
            self._cpp.dynamic_lds_bytes,
            *self._cpp.flags[self._target.backend],
            *self._settings(),
        )
        texts = [setting.value for setting in settings if isinstance(setting.value, str)]
        if isinstance(entry := self._entry, OpEntry):
            texts += [*entry.op.passed.values(), *entry.op.grid, *dict(entry.op.constants).values()]
            texts += {name for bucket in entry.op.buckets for case in bucket.cases for name in case.config}
        read = set(_IDENTIFIER.findall(" ".join(texts)))
        unused = [name for name in self._keys if name not in read and name not in self._words]
        for name in unused[:_MAX_UNUSED]:
            cause = f"the macro `{name}` is not used in {self._entry.kernel} or its headers"
            remedy = did_you_mean(name, filter(str.isupper, self._words), "remove it, or `ignore` it in its table")
            yield Problem.of("unused", self._keys[name], cause, remedy, name=name)

    def _settings(self) -> Iterator[Setting]:
        yield from (setting for row in self._entry.configs for setting in row.settings.values())
        yield from (setting for settings in self._entry.matrix.values() for setting in settings)


def _argument(passed: Setting | None) -> Argument:
    """The type that an op passes, less the alignment and size, which C++ code is not specialized on."""
    return parse_type(passed.value).base if passed and passed.value else Constant(None)


def _written(entry: KernelEntry) -> tuple[str, ...]:
    if not isinstance(entry, OpEntry):
        return ()
    return tuple(sorted(name for name, text in entry.op.passed.items() if text in entry.op.contract.outputs))
