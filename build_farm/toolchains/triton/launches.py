"""A launch as Triton's JIT sees it, in our terms."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from build_farm.model.arguments import (
    BadTypeError,
    Constant,
    leaves,
    parse_type,
)
from build_farm.model.encoding import canonical, digest_of
from build_farm.model.recording import RECORDING_FORMAT, Line, written
from build_farm.model.targets import Target
from build_farm.model.values import Config, agrees, element_of
from build_farm.model.variants import Kernel, Specialization
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton.constants import encode
from build_farm.toolchains.triton.identity import Identity, identify
from build_farm.toolchains.triton.kernels import RESERVED_OPTIONS, changed_options, undecorate
from build_farm.toolchains.triton.settings import Snapshot, unsupported
from build_farm.toolchains.triton.signatures import argument_for


def specialize(
    jit: Any, kernel: Kernel, target: Target, values: Sequence[Any], keywords: Mapping[str, Any], now: Snapshot
) -> Specialization:
    """`values` come from the kernel's binder, and `keywords` are all that the launch named."""
    sized = target.backend == "hip"
    arguments = tuple(argument_for(p, value, sized=sized) for p, value in zip(jit.params, values, strict=True))
    # A constexpr that is passed by keyword, and has an option's name, sets that option too.
    given = {name: option_value(name, value) for name, value in keywords.items() if name in kernel.options}
    known = {*given, *kernel.foreign_options, *RESERVED_OPTIONS, *(p.name for p in kernel.parameters)}
    for name in keywords.keys() - known:
        raise KeyError(f"{kernel.name} has no parameter or compiler option `{name}`")
    reserved = {name: encode(keywords[name]) for name in ("ir_override", "arch") if keywords.get(name)}
    options = changed_options(now.with_options(given), kernel.options) | reserved
    return Specialization(arguments, options, knobs=now.by_backend[target.backend])


def identity_of_constants(values: Sequence[Any]) -> Identity | None:
    """The identity of the objects that a launch passes as constants, if there are any: they read variables too."""
    objects = list(_objects(values))
    return identify(tuple(objects)) if objects else None


def _objects(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        value = value.value if isinstance(value, tl.constexpr) else value
        if type(value) in (tuple, list):
            yield from _objects(value)
        elif value is not None and type(value) not in (bool, int, float, str, tl.dtype):
            yield value


def option_value(name: str, value: Any) -> Any:
    if name != "extern_libs":
        return encode(value)
    digests = {}
    for library, path in dict(value or {}).items():
        with open(path, "rb") as file:
            digests[library] = {"file": digest_of(file.read())}
    return digests or None


def unlaunchable(specialization: Specialization) -> str | None:
    """Why our launcher could not pass these arguments, if it could not."""
    for name in specialization.options.keys() & RESERVED_OPTIONS:
        return f"it sets the option `{name}`"
    try:
        for _, leaf in leaves(specialization.arguments):
            if isinstance(leaf, str):
                parse_type(leaf)
    except BadTypeError as error:
        return str(error)
    return unsupported(specialization.knobs)


def place_of(jit: Any) -> str | None:
    """The name under which a build can import this kernel; None if it is made at run time."""
    module = sys.modules.get(jit.__module__)
    if module is None or not os.path.isfile(getattr(module, "__file__", None) or ""):
        return None
    names = sorted(
        (name for name, candidate in kernels_in(module) if candidate is jit), key=lambda n: n != jit.__qualname__
    )
    return f"{module_name(jit.__module__)}:{names[0]}" if names else None


def kernels_in(module: Any) -> list[tuple[str, Any]]:
    """The kernels among a module's variables and its classes' members."""
    members = dict(vars(module))
    for name, value in vars(module).copy().items():
        if isinstance(value, type) and value.__module__ == module.__name__:
            members |= {f"{name}.{member}": item for member, item in vars(value).items()}
    # Lazy modules and proxies answer for any attribute, so look only at what can be launched.
    launchable = ((n, v) for n, v in members.items() if isinstance(v, JITCallable) or hasattr(type(v), "run"))
    return [(name, decorated.jit) for name, value in launchable if (decorated := undecorate(value))]


def variant_line(
    place: str | None, kernel: Kernel, target: str, specialization: Specialization, keywords: Mapping[str, Any]
) -> Line:
    """The recording's line for a launch."""
    why = "it is made at run time, so no build can import it" if place is None else unlaunchable(specialization)
    text = canonical(specialization)
    if not why and ("<locals>" in text or "<lambda>" in text or ':","source"' in text):
        why = "one of its constexprs is made at run time, so no build can import it"
    if why:
        return unservable_line(f"{module_name(kernel.module)}:{kernel.name}", target, why)
    assert place is not None
    pairs = list(zip(kernel.parameters, specialization.arguments, strict=True))
    config = {p.name: item.value for p, item in pairs if p.constexpr and isinstance(item, Constant)}
    # A constexpr that has an option's name sets that option too, unless the launch passed it by position.
    settings = kernel.options | specialization.options
    apart = {
        name: {"constant": v} for name, v in config.items() if name in settings and not agrees({name: v}, settings)
    }
    config |= specialization.options | apart
    if "extern_libs" in config:
        config["extern_libs"] = {name: os.path.abspath(path) for name, path in dict(keywords["extern_libs"]).items()}
    signature = {parameter.name: written(item) for parameter, item in pairs if not parameter.constexpr}
    return Line.of_variant(place, target, signature, without_sources(config), specialization.knobs)


def unservable_line(kernel: str, target: str, why: str) -> Line:
    return Line(RECORDING_FORMAT, kernel, target, unservable=why)


def tuning_facts(arguments: Mapping[str, Any]) -> Config:
    """What a pinned winner's `when` is compared with: a tensor stands for its dtype."""
    return {
        name: element_of(value.dtype) or str(value.dtype) if hasattr(value, "data_ptr") else encode(value)
        for name, value in arguments.items()
    }


def without_sources(value: Any) -> Any:
    """A recording names a function by where it is, and stays true when that function is edited."""
    if isinstance(value, list):
        return list(map(without_sources, value))
    if isinstance(value, dict):
        return {key: without_sources(item) for key, item in value.items() if (key, "ref" in value) != ("source", True)}
    return value
