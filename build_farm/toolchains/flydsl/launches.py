"""Converts a call of a @jit function to a kernel and a specialization, and back."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flydsl.compiler.jit_argument import is_type_param_annotation
from flydsl.expr.typing import Constexpr

from build_farm._patch import private
from build_farm.model.arguments import BadTypeError, Constant
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import Code, NotImportableError, did_you_mean
from build_farm.model.recording import written
from build_farm.model.values import Config, Value, value_key
from build_farm.model.variants import Kernel, Parameter, Specialization
from build_farm.toolchains.common.imports import import_module, module_name
from build_farm.toolchains.flydsl import factories, signatures
from build_farm.toolchains.flydsl.compat import autotune, jit_function
from build_farm.toolchains.flydsl.constants import decode, encode
from build_farm.toolchains.flydsl.settings import Settings, with_llvm_options

HINTS = ("waves_per_eu", "maxnreg", "fast_fp_math", "unsafe_fp_math", "fastmath", "llvm_options")
# One name may be a parameter, an argument of the factory, and a hint. The last two then take a prefix.
_FACTORY, _HINT = "factory.", "hint."
_EMPTY = inspect.Parameter.empty


class BadSettingError(Exception):
    """A call cannot be made from a variant's settings. `name` is the setting or parameter at fault."""

    def __init__(self, code: Code, name: str, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.code, self.name, self.remedy = code, name, remedy


@dataclass(frozen=True)
class LaunchRequest:
    """One call of a @jit function."""

    jit: Any
    # Holds `self`, for a method.
    owner: tuple[Any, ...]
    call: inspect.BoundArguments
    hints: dict[str, Any]

    @property
    def factory_call(self) -> factories.FactoryCall:
        """The call that made the function. It has no arguments if no factory did."""
        return factories.factory_call_of(self.jit) or factories.FactoryCall(None, {}, {})

    @cached_property
    def kernel(self) -> Kernel:
        """The kernel. Its `source` only names the function: each variant's `program` identifies the code."""
        function = self.jit.func
        parameters = tuple(Parameter(p.name, _is_constant(p)) for p in self.call.signature.parameters.values())
        options = {
            self._factory_key(name): None if v is _EMPTY else encode(v)
            for name, v in self.factory_call.defaults.items()
        }
        options |= dict.fromkeys(map(self._hint_key, HINTS))
        source = fingerprint("flydsl", function.__qualname__, parameters)
        # As a `kernel` entry names it: `function`, or `factory.function`.
        outer, inside, _ = function.__qualname__.partition(".<locals>.")
        name = f"{outer}.{function.__name__}" if inside else outer
        return Kernel("flydsl", module_name(function.__module__), name, source, parameters, options)

    def resolved(self) -> Iterator[tuple[bool, Any]]:
        """Yield for each parameter whether it is compiled in, and its value as FlyDSL takes it."""
        for name, value in self.call.arguments.items():
            constant = _is_constant(parameter := self.call.signature.parameters[name])
            yield constant, value if constant else signatures.resolved(value, parameter.annotation)

    def convert_manifest_arguments(self) -> None:
        """Replace the types and tensors of a `call` entry with what FlyDSL takes. Raises BadTypeError."""
        for name, parameter in self.call.signature.parameters.items():
            if not _is_constant(parameter):
                self.call.arguments[name] = signatures.from_manifest(self.call.arguments[name], parameter.annotation)

    def specialization(self, program: str, knobs: Settings) -> Specialization:
        arguments = tuple(
            Constant(encode(v)) if constant else signatures.describe(v) for constant, v in self.resolved()
        )
        options = {}
        for name, value in self.factory_call.arguments.items():
            default, key = self.factory_call.defaults[name], self._factory_key(name)
            if default is _EMPTY or key != name or value_key(encode(value)) != value_key(encode(default)):
                options[key] = encode(value)
        options |= {self._hint_key(name): encode(value) for name, value in sorted(self.hints.items())}
        return Specialization(arguments, options, program, knobs)

    def overlaid(self, settings: Config) -> "LaunchRequest":
        """Return this call with other constexprs, factory arguments or hints."""
        jit, made_by = self.jit, self.factory_call
        keys = {name: self._factory_key(name) for name in made_by.defaults}
        if changed := {name: _decoded(key, settings) for name, key in keys.items() if key in settings}:
            jit = _call_factory(made_by.factory, made_by.arguments | changed, jit.func.__name__)
        arguments = self.call.arguments | {n: _decoded(n, settings) for n in self.call.arguments if n in settings}
        hints = {name: value for name, value in self.hints.items() if self.jit.compile_hints.get(name) is not value}
        hints = jit.compile_hints | hints | self._hints_in(settings)
        return LaunchRequest(jit, self.owner, inspect.BoundArguments(_signature(jit), arguments), hints)

    def _hints_in(self, settings: Config) -> dict[str, Any]:
        names = {key.removeprefix(_HINT): key for key in settings if key.startswith(_HINT)}
        names |= {name: name for name in HINTS if name in settings and self._hint_key(name) == name}
        return {name: _decoded(key, settings) for name, key in names.items()}

    def _factory_key(self, name: str) -> str:
        return _FACTORY + name if name in self.call.signature.parameters else name

    def _hint_key(self, name: str) -> str:
        taken = name in self.call.signature.parameters or name in self.factory_call.defaults
        return _HINT + name if taken or name not in HINTS else name


def request_of(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LaunchRequest:
    """Bind a call's arguments. Raises TypeError if they do not fit."""
    signature, cut = _signature(jit), int(private(jit, "_has_self_param"))
    call = signature.bind(*args[cut:], **kwargs)
    call.apply_defaults()
    return LaunchRequest(jit, args[:cut], call, with_llvm_options(private(jit, "_effective_compile_hints")()))


def find(place: str) -> tuple[Any, str] | None:
    """Return the @jit function at this place, or its factory and its name. None if it is neither."""
    module, _, path = place.rpartition(":")
    owner: Any = import_module(module)
    *outer, last = path.split(".")
    for name in outer:
        owner = getattr(owner, name, None)
    named = getattr(owner, last, None)
    if isinstance(jit := named.fn if isinstance(named, autotune.Autotuner) else named, jit_function.JitFunction):
        return jit, ""
    is_factory = named is None and callable(owner) and inspect.isfunction(inspect.unwrap(owner))
    return (owner, last) if is_factory else None


def function_at(place: str, settings: Config) -> Any:
    """Return the @jit function at this place. A factory takes its arguments from `settings`."""
    if (located := find(place)) is None:
        raise BadSettingError("not-found", place, f"`{place}` is not a @flyc.jit function", "check the name")
    target, name = located
    if not name:
        return target
    given = {}
    for parameter, default in factories.defaults_of(target).items():
        if key := next((key for key in (_FACTORY + parameter, parameter) if key in settings), None):
            given[parameter] = _decoded(key, settings)
        elif default is _EMPTY:
            cause = f"{target.__name__} needs `{parameter}`"
            raise BadSettingError("missing-argument", parameter, cause, "add it to `configs` or `matrix`")
    return _call_factory(target, given, name)


def request_for(jit: Any, settings: Config) -> LaunchRequest:
    """Make a call from `settings`: the types of run-time arguments, constexprs, and hints."""
    signature, name = _signature(jit), jit.func.__qualname__
    if private(jit, "_has_self_param"):
        raise BadSettingError("unsupported", name, f"{name} is a method", "use a `call` entry, which makes its object")
    values = {name: _argument(parameter, settings) for name, parameter in signature.parameters.items()}
    bare = LaunchRequest(jit, (), inspect.BoundArguments(signature, values), {})
    known = {*values, *bare.kernel.options}
    for name in (name for name in settings if name not in known and not name.startswith(_HINT)):
        cause = f"unknown key `{name}`: not a parameter of {bare.kernel.name} or its factory, nor a compile hint"
        raise BadSettingError("unknown-key", name, cause, did_you_mean(name, known))
    return LaunchRequest(jit, (), bare.call, jit.compile_hints | bare._hints_in(settings))


def request_from(place: str, specialization: Specialization) -> LaunchRequest:
    jit = function_at(place, specialization.options)
    listed = dict(zip(_signature(jit).parameters, specialization.arguments, strict=False))
    settings = {name: item.value if isinstance(item, Constant) else written(item) for name, item in listed.items()}
    return request_for(jit, settings | specialization.options)


def _signature(jit: Any) -> inspect.Signature:
    private(jit, "_ensure_sig")()
    signature: inspect.Signature = private(jit, "_sig")
    return signature


def _is_constant(parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    return bool(Constexpr.is_constexpr_annotation(annotation) or is_type_param_annotation(annotation))


def _argument(parameter: inspect.Parameter, settings: Config) -> Any:
    name, constant = parameter.name, _is_constant(parameter)
    if name not in settings and parameter.default is not _EMPTY:
        return parameter.default
    if constant and name in settings:
        return _decoded(name, settings)
    if constant:
        raise BadSettingError(
            "missing-constexpr", name, f"missing constexpr `{name}`", "add it to `configs` or `matrix`"
        )
    if (text := settings.get(name, signatures.describe_type(parameter.annotation))) is None:
        raise BadSettingError("missing-argument", name, f"missing argument `{name}`", "add it to `signature`")
    try:
        return signatures.placeholder(str(text))
    except BadTypeError as error:
        raise BadSettingError("invalid-value", name, str(error), error.remedy) from None


def _decoded(name: str, settings: Mapping[str, Value]) -> Any:
    try:
        return decode(settings[name])
    except NotImportableError as error:
        raise BadSettingError(error.code, name, str(error), error.remedy) from None


def _call_factory(factory: Any, given: Mapping[str, Any], name: str) -> Any:
    try:
        jit = factories.make(factory, given, name)
    except Exception as error:
        cause = f"{factory.__name__} raises {type(error).__name__}: {error}"
        raise BadSettingError("invalid-value", name, cause, "fix the config, or exclude it for this target") from None
    if jit is None:
        cause = f"{factory.__name__} makes no @flyc.jit function `{name}`"
        raise BadSettingError("not-found", name, cause, "check the name")
    return jit
