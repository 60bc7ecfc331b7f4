"""One call of a @jit function, in our terms, and the same call made again from those terms."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flydsl.compiler.jit_argument import is_type_param_annotation
from flydsl.expr.typing import Constexpr

from build_farm.model.arguments import BadTypeError, Constant
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import NotImportableError, did_you_mean
from build_farm.model.recording import written
from build_farm.model.values import Config, Value, value_key
from build_farm.model.variants import Kernel, Parameter, Specialization
from build_farm.toolchains.common.imports import import_module, module_name
from build_farm.toolchains.flydsl import factories, signatures
from build_farm.toolchains.flydsl.compat import autotune, jit_function
from build_farm.toolchains.flydsl.constants import decode, encode

HINTS = ("waves_per_eu", "maxnreg", "fast_fp_math", "unsafe_fp_math", "fastmath", "llvm_options")
# One name may be a parameter, an argument of the factory, and a hint. The later two then take a prefix.
_MADE, _HINT = "factory.", "hint."
_EMPTY = inspect.Parameter.empty


class BadSettingError(Exception):
    def __init__(self, name: str, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.name = name
        self.remedy = remedy


@dataclass(frozen=True)
class Request:
    jit: Any
    # Holds `self`, for a method.
    owner: tuple[Any, ...]
    call: inspect.BoundArguments
    hints: dict[str, Any]

    @cached_property
    def kernel(self) -> Kernel:
        """`source` names only the function. What it does is in each variant's `program`."""
        function, factory_call = self.jit.func, factories.factory_call_of(self.jit)
        parameters = tuple(Parameter(p.name, _is_constant(p)) for p in self.call.signature.parameters.values())
        defaults = factory_call.defaults if factory_call else {}
        options = {self._made(name): None if v is _EMPTY else encode(v) for name, v in defaults.items()}
        options |= dict.fromkeys(map(self._hint, HINTS))
        source = fingerprint("flydsl", function.__qualname__, parameters)
        # As a `kernel` entry names it: `function`, or `factory.function`.
        outer, inside, _ = function.__qualname__.partition(".<locals>.")
        name = f"{outer}.{function.__name__}" if inside else outer
        return Kernel("flydsl", module_name(function.__module__), name, source, parameters, options)

    def resolved(self) -> Iterator[tuple[bool, Any]]:
        """For each parameter, whether it is compiled in, and its value as FlyDSL takes it."""
        for name, value in self.call.arguments.items():
            constant = _is_constant(parameter := self.call.signature.parameters[name])
            yield constant, value if constant else signatures.resolved(value, parameter.annotation)

    def take_manifest_arguments(self) -> None:
        """Raises BadTypeError."""
        for name, parameter in self.call.signature.parameters.items():
            if not _is_constant(parameter):
                self.call.arguments[name] = signatures.from_manifest(self.call.arguments[name], parameter.annotation)

    def specialization(self, program: str) -> Specialization:
        found = tuple(Constant(encode(v)) if constant else signatures.spelled(v) for constant, v in self.resolved())
        options = {}
        if factory_call := factories.factory_call_of(self.jit):
            for name, value in factory_call.arguments.items():
                default, key = factory_call.defaults[name], self._made(name)
                if default is _EMPTY or key != name or value_key(encode(value)) != value_key(encode(default)):
                    options[key] = encode(value)
        options |= {self._hint(name): encode(value) for name, value in sorted(self.hints.items())}
        return Specialization(found, options, program)

    def overlaid(self, settings: Config) -> "Request":
        """With other constexprs, arguments of its factory, or hints."""
        jit, factory_call = self.jit, factories.factory_call_of(self.jit)
        changed = {
            name: key
            for name in (factory_call.defaults if factory_call else ())
            if (key := self._made(name)) in settings
        }
        if factory_call and changed:
            given = factory_call.arguments | {name: _decoded(key, settings) for name, key in changed.items()}
            jit = _made(factory_call.factory, given, jit.func.__name__)
        own = {name: _decoded(name, settings) for name in self.call.arguments if name in settings}
        hints = {name: value for name, value in self.hints.items() if self.jit.compile_hints.get(name) is not value}
        hints = jit.compile_hints | hints | self._hints_in(settings)
        return Request(jit, self.owner, inspect.BoundArguments(_signature(jit), self.call.arguments | own), hints)

    def _hints_in(self, settings: Config) -> dict[str, Any]:
        names = {key.removeprefix(_HINT): key for key in settings if key.startswith(_HINT)}
        names |= {name: name for name in HINTS if name in settings and self._hint(name) == name}
        return {name: _decoded(key, settings) for name, key in names.items()}

    def _made(self, name: str) -> str:
        return _MADE + name if name in self.call.signature.parameters else name

    def _hint(self, name: str) -> str:
        factory_call = factories.factory_call_of(self.jit)
        taken = name in self.call.signature.parameters or (factory_call and name in factory_call.defaults)
        return _HINT + name if taken or name not in HINTS else name


def request_of(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    """Raises TypeError if the arguments do not fit."""
    signature = _signature(jit)
    cut = int(jit._has_self_param)
    call = signature.bind(*args[cut:], **kwargs)
    call.apply_defaults()
    return Request(jit, args[:cut], call, jit._effective_compile_hints())


def find(place: str) -> tuple[Any, str] | None:
    """The @jit function at this place; or its factory, and its name. None if it is neither."""
    module, _, path = place.rpartition(":")
    found: Any = import_module(module)
    *outer, last = path.split(".")
    for name in outer:
        found = getattr(found, name, None)
    named = getattr(found, last, None)
    if isinstance(jit := named.fn if isinstance(named, autotune.Autotuner) else named, jit_function.JitFunction):
        return jit, ""
    is_factory = named is None and callable(found) and inspect.isfunction(inspect.unwrap(found))
    return (found, last) if is_factory else None


def function_at(place: str, settings: Config) -> Any:
    """A factory takes its arguments from `settings`."""
    if (found := find(place)) is None:
        raise BadSettingError("", f"`{place}` is no @flyc.jit function", "check the name")
    target, name = found
    if not name:
        return target
    given = {}
    for parameter, default in factories.defaults_of(target).items():
        if key := next((key for key in (_MADE + parameter, parameter) if key in settings), None):
            given[parameter] = _decoded(key, settings)
        elif default is _EMPTY:
            raise BadSettingError("", f"{target.__name__} needs `{parameter}`", "add it to `configs` or `matrix`")
    return _made(target, given, name)


def request_for(jit: Any, settings: Config) -> Request:
    """`settings` has the types of its run-time arguments, its constexprs, and hints."""
    signature = _signature(jit)
    if jit._has_self_param:
        raise BadSettingError("", f"{jit.func.__qualname__} is a method", "use a `call` entry, which makes its object")
    values = {name: _argument(parameter, settings) for name, parameter in signature.parameters.items()}
    bare = Request(jit, (), inspect.BoundArguments(signature, values), {})
    known = {*values, *bare.kernel.options}
    for name in (name for name in settings if name not in known and not name.startswith(_HINT)):
        cause = f"unknown key `{name}`: it is no parameter of {bare.kernel.name} or of its factory, and no compile hint"
        raise BadSettingError(name, cause, did_you_mean(name, known))
    return Request(jit, (), bare.call, jit.compile_hints | bare._hints_in(settings))


def request_from(place: str, specialization: Specialization) -> Request:
    jit = function_at(place, specialization.options)
    listed = dict(zip(_signature(jit).parameters, specialization.arguments, strict=False))
    settings = {name: item.value if isinstance(item, Constant) else written(item) for name, item in listed.items()}
    return request_for(jit, settings | specialization.options)


def _signature(jit: Any) -> inspect.Signature:
    jit._ensure_sig()
    signature: inspect.Signature = jit._sig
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
    text = None if constant else settings.get(name, signatures.spelled_type(parameter.annotation))
    if text is None:
        where = "`configs` or `matrix`" if constant else "`signature`"
        raise BadSettingError(
            "", f"the parameter `{name}` has no {'value' if constant else 'type'}", f"add it to {where}"
        )
    try:
        return signatures.stand_in(str(text))
    except BadTypeError as error:
        raise BadSettingError(name, str(error), error.remedy) from None


def _decoded(name: str, settings: Mapping[str, Value]) -> Any:
    try:
        return decode(settings[name])
    except NotImportableError as error:
        raise BadSettingError(name, str(error), error.remedy) from None


def _made(factory: Any, given: Mapping[str, Any], name: str) -> Any:
    try:
        jit = factories.make(factory, given, name)
    except Exception as error:
        cause = f"{factory.__name__} raises {type(error).__name__}: {error}"
        raise BadSettingError("", cause, "mend the config, or exclude it for this target") from None
    if jit is None:
        raise BadSettingError("", f"{factory.__name__} makes no @flyc.jit function `{name}`", "check the name")
    return jit
