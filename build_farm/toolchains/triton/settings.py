"""Triton's settings: the knobs and variables that change the code, as they are at one moment.

The list comes from Triton itself, so a knob that we have never heard of counts. Only the exceptions are listed here.
"""

import atexit
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import triton
from triton import knobs
from triton._C import libtriton

from build_farm._patch import patch, private
from build_farm.model.matching import differing_settings
from build_farm.model.targets import Backend
from build_farm.model.values import Config
from build_farm.toolchains.triton import SPEC
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.tools import file_digest, installed_file

Settings = Mapping[str, str]

_VENDORS = {"hip": "amd", "cuda": "nvidia"}
_OTHER_GROUPS = ("build", "redis", "cache", "autotuning", "proton")
# These print, add debug info, or steer Triton's cache or its launcher.
_HARMLESS_PARTS = ("DUMP", "TIMING", "DIAGNOSTICS", "LLVM_DEBUG", "THREADING", "LINE_INFO", "_DI_", "VERSION_CHECK")
_HARMLESS = frozenset(
    {"USE_IR_LOC", "TRITON_STORE_BINARY_ONLY", "TRITON_ALWAYS_COMPILE", "TRITON_FRONT_END_DEBUGGING"}
    | {"TRITON_INTERPRET", "TRITON_MOCK_PTX_VERSION", "TRITON_LIBCUDA_PATH", "TRITON_LIBHIP_PATH"}
    | {"TRITON_NVDISASM_PATH"}
)
# These only set a compiler option, and count as that option.
_OPTIONS = {"TRITON_DEBUG": "debug", "TRITON_DEFAULT_FP_FUSION": "enable_fp_fusion", "PTXAS_OPTIONS": "ptx_options"}
# These change how fast the code is, and not what it computes. Any other setting may change the numerics.
_SPEED_ONLY = frozenset(
    {"AMDGCN_USE_BUFFER_OPS", "AMDGCN_USE_BUFFER_ATOMICS", "AMDGCN_ANALYZE_SMALL_TENSOR_RANGE"}
    | {"AMDGCN_SCALARIZE_PACKED_FOPS", "TRITON_HIP_USE_BLOCK_PINGPONG", "TRITON_HIP_USE_IN_THREAD_TRANSPOSE"}
    | {"TRITON_HIP_USE_ASYNC_COPY", "TRITON_HIP_USE_COEXEC_SCHEDULER", "TRITON_HIP_USE_EXPERT_SCHEDULING"}
    | {"TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"}
)
_GROUPS = {
    name: group
    for name, group in vars(knobs).items()
    if isinstance(group, knobs.base_knobs) and name not in _OTHER_GROUPS
}
# Each knob's group and descriptor, by its variable.
_KNOBS = {knob.key: (name, knob) for name, group in _GROUPS.items() for knob in group.knob_descriptors.values()}
_OVERRIDES = [vars(group) for group in _GROUPS.values()]
DEFAULT_FUSION = _KNOBS["TRITON_DEFAULT_FP_FUSION"][1].default
_TRITON = os.path.dirname(triton.__file__)


class Snapshot:
    """The settings at one moment. `current` returns the same object for equal ones."""

    def __init__(self, values: dict[str, str], options: Config) -> None:
        # Those that differ from the default, by variable, for each vendor. A file or a function is given by a digest.
        self.by_backend = {backend: {n: v for n, v in values.items() if applies(n, backend)} for backend in _VENDORS}
        # The compiler options that a launch gets if it does not name them.
        self.options = options
        self.variables_of_options = {option: variable for variable, option in _OPTIONS.items() if option in options}

    def with_options(self, given: Mapping[str, Any]) -> Config:
        """A launch's options, as the JIT completes them."""
        named = {name: value for name, value in given.items() if value is not None}
        return (
            {"enable_fp_fusion": DEFAULT_FUSION}
            | self.options
            | named
            | ({"debug": True} if self.options.get("debug") else {})
        )


class _Watch:
    """Tells at the cost of two comparisons that no knob or variable has been set."""

    def __init__(self) -> None:
        self.latest: Snapshot | None = None
        self.overrides: list[dict[str, Any]] = []
        self.members: list[Any] = []
        self.known: dict[str, Snapshot] = {}
        for name in ("putenv", "unsetenv"):  # `os.environ` calls these.
            patch(os, name, self._noticing(getattr(os, name)))

    def _noticing(self, function: Any) -> Any:
        @functools.wraps(function)
        def noticing(*arguments: Any) -> None:
            function(*arguments)
            self.latest = None

        return noticing


_WATCH = _Watch()


@atexit.register
def _release_compiler() -> None:
    """Drop our references to the compiler's bindings, which print a long report if they outlive Python."""
    _WATCH.members = []
    _patchable.cache_clear()


def current(*, rescan: bool = False) -> Snapshot:
    """The settings now. Patches of the compiler's functions are noticed on `rescan`, or when a setting changes."""
    snapshot = _WATCH.latest
    if snapshot is None or _WATCH.overrides != _OVERRIDES or (rescan and _WATCH.members != _members()):
        _WATCH.overrides, _WATCH.members = list(map(dict, _OVERRIDES)), _members()
        values, options = dict(sorted((_variables() | _patches()).items())), _option_defaults()
        key = repr((values, options))
        snapshot = _WATCH.latest = _WATCH.known.get(key) or _WATCH.known.setdefault(key, Snapshot(values, options))
    return snapshot


def unchanged_from(snapshot: Snapshot) -> tuple[tuple[dict[str, Any], str, Any], tuple[Any, Any]]:
    """What `current` tests, for a launch plan: a variable with its value, and an object with its copy."""
    return (vars(_WATCH), "latest", snapshot), (_OVERRIDES, _WATCH.overrides)


def same_numerics(first: Settings, second: Settings) -> bool:
    return _SPEED_ONLY.issuperset(differing_settings(first, second))


def is_portable(value: str) -> bool:
    """Whether another process can take this setting on. It cannot get a file or a function from a digest."""
    return not value.startswith("sha256:")


def unsupported(settings: Settings) -> str | None:
    return next(
        (f"it sets {name}, and {SPEC.reserved_env[name]}" for name in settings if name in SPEC.reserved_env), None
    )


@contextmanager
def applied(settings: Settings, backend: Backend) -> Iterator[None]:
    """Put exactly these settings in force, with default options. It changes the environment, so only workers use it."""
    before = current().by_backend[backend]
    changes: dict[str, str | None] = {name: None for name, value in before.items() if is_portable(value)}
    changes |= {name: value for name, value in settings.items() if is_portable(value)}
    files = {name: value for name, value in settings.items() if not is_portable(value) and before.get(name) != value}
    changes |= {name: path for name, digest in files.items() if (path := installed_file(name, digest))}
    changes = {name: value for name, value in changes.items() if before.get(name) != value}
    if current().options or not knobs.compilation.disable_line_info:
        changes |= dict.fromkeys(_OPTIONS) | dict(SPEC.env)
    restore = saved() if changes else lambda: None
    try:
        for name, value in changes.items():
            if name in _KNOBS:
                vars(_GROUPS[_KNOBS[name][0]]).pop(_KNOBS[name][1].name, None)
            _set_variable(name, value)
        yield
    finally:
        restore()


def saved() -> Callable[[], None]:
    """Return a function that restores the knobs and the environment to what they are now."""
    overrides, environment = list(map(dict, _OVERRIDES)), dict(os.environ)

    def restore() -> None:
        for live, copy in zip(_OVERRIDES, overrides, strict=True):
            live.clear()
            live.update(copy)
        for name in environment.keys() | os.environ.keys():
            if os.environ.get(name) != environment.get(name):
                _set_variable(name, environment.get(name))

    return restore


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def applies(name: str, backend: str) -> bool:
    vendor = _KNOBS[name][0] if name in _KNOBS else name.partition(" ")[0]
    return vendor not in _VENDORS.values() or vendor == _VENDORS[backend]


def _variables() -> dict[str, str]:
    native = private(libtriton, "get_cache_invalidating_env_vars")()
    values = {
        name: {"true": "1"}.get(text, text) for name, text in native.items() if text != "false" and name not in _KNOBS
    }
    values = {name: text for name, text in values.items() if _counts(name)}
    for name, (group, knob) in _KNOBS.items():
        if _counts(name) and (text := _spelled(_GROUPS[group], knob)) is not None:
            values[name] = text
    if mode := knobs.compilation.instrumentation_mode:
        values["TRITON_INSTRUMENTATION_MODE"] = mode
    if hook := getattr(knobs.runtime, "add_stages_inspection_hook", None):
        values["add_stages_inspection_hook"] = identify(hook).digest
    return {
        name: file_digest(text) if os.path.isabs(text) and os.path.isfile(text) else text
        for name, text in values.items()
    }


def _counts(name: str) -> bool:
    return not (name in _HARMLESS or name in _OPTIONS or any(part in name for part in _HARMLESS_PARTS))


def _spelled(group: Any, knob: Any) -> str | None:
    """A knob's value as its variable would give it; None for the default."""
    if default := getattr(knob, "default_path", None):  # Reading a tool's knob would run the tool.
        path = vars(group).get(knob.name) or os.environ.get(knob.key) or default
        if path == default or not os.path.isfile(path):
            return None
        is_a_copy = os.path.isfile(default) and file_digest(path) == file_digest(default)
        return None if is_a_copy else os.path.abspath(path)
    value = getattr(group, knob.name)
    if value in (None, "") or value == getattr(knob, "default", None):
        return None
    return str(int(value) if isinstance(value, bool) else value)


def _option_defaults() -> Config:
    options: Config = {"debug": True} if knobs.runtime.debug else {}
    if (fusion := bool(knobs.language.default_fp_fusion)) != DEFAULT_FUSION:
        options["enable_fp_fusion"] = fusion
    # Triton reads PTXAS_OPTIONS once, when it defines this class.
    if flags := getattr(
        getattr(sys.modules.get("triton.backends.nvidia.compiler"), "CUDAOptions", None), "ptx_options", None
    ):
        options["ptx_options"] = flags
    return options


def _patches() -> dict[str, str]:
    """The functions of a back end, and of Triton's native library, that a program has replaced with its own."""
    patches = {}
    for label, namespace in _patchable():
        for name, member in namespace.items():
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(function) is FunctionType and _is_foreign(function):
                patches[f"{label} {name}"] = _function_digest(function)
    return patches


def _members() -> list[Any]:
    return list(itertools.chain.from_iterable(namespace.values() for _, namespace in _patchable()))


def _is_foreign(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    is_standard = file.startswith(os.path.dirname(os.__file__)) and "-packages" not in file
    return not (file.startswith((_TRITON, "<frozen")) or is_standard)


@functools.cache
def _function_digest(function: FunctionType) -> str:
    return identify(function).digest


@functools.cache
def _patchable() -> list[tuple[str, Mapping[str, Any]]]:
    namespaces: list[tuple[str, Mapping[str, Any]]] = []
    for vendor in set(_VENDORS.values()) & triton.backends.backends.keys():
        backend = triton.backends.backends[vendor].compiler
        namespaces += [(f"{vendor} back end's", vars(owner)) for owner in (backend, sys.modules[backend.__module__])]
    modules = [libtriton]
    for module in modules:  # It grows as the loop finds submodules.
        modules += [item for item in vars(module).values() if isinstance(item, ModuleType) and item not in modules]
    names = (module.__name__.partition("libtriton.")[2].replace(".", " ") for module in modules[1:])
    return namespaces + list(zip(names, map(vars, modules[1:]), strict=True))
