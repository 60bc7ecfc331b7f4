"""FlyDSL's settings: the variables and LLVM options that change the code, as they are at one moment.

The list comes from FlyDSL itself, so a variable that we have never heard of counts. Only the exceptions are named here.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import flydsl
from flydsl.utils import env

from build_farm._patch import patch, private
from build_farm.model.matching import differing_settings
from build_farm.toolchains.flydsl import SPEC
from build_farm.toolchains.flydsl.compat import jit_function

Settings = dict[str, str]

# These choose the target, say whether to launch, name a folder for output, or steer FlyDSL's own cache.
_HARMLESS = {"ARCH", "COMPILE_ONLY", "FLYDSL_KTRACE_DUMP_DIR", "FLYDSL_EXTRA_SOURCE_DIRS"}
# Of these groups, only the variables that FlyDSL keys its own cache by count.
_OTHER_GROUPS = ("autotune", "debug", "runtime")
_DEBUG_INFO = "FLYDSL_DEBUG_ENABLE_DEBUG_INFO"
# These do not change what the code computes. Any other setting may.
_SAME_NUMERICS = {"FLYDSL_COMPILE_OPT_LEVEL", _DEBUG_INFO}

_GROUPS = {name: group for name, group in vars(env).items() if isinstance(group, env.EnvManager)}
_OPTIONS = {option.env_var: (name, option) for name, group in _GROUPS.items() for option in group.options.values()}
_FOR_ALL = {name for name, (group, _) in _OPTIONS.items() if group not in _OTHER_GROUPS}
_FOR_ALL = _FOR_ALL.union(private(jit_function, "_CACHE_INVALIDATING_ENV_VARS")) - _HARMLESS
_BY_TARGET: Mapping[str, tuple[str, ...]] = getattr(jit_function, "_TARGET_CACHE_INVALIDATING_ENV_VARS", {})


class Variables:
    """The settings for one target."""

    def __init__(self, target: str) -> None:
        self._names = sorted(_FOR_ALL.union(_BY_TARGET.get(target, ())))
        self._known: dict[tuple[tuple[str, str], ...], Settings] = {}

    def current(self) -> Settings:
        """Those that differ from the default. Equal settings give the same object."""
        values = tuple((name, text) for name in self._names if (text := _spelled(name)) is not None)
        return self._known.setdefault(values, dict(values))

    def saved(self) -> Callable[[], None]:
        """Return a function that restores the variables to what they are now."""
        values = [(name, os.environ.get(name)) for name in self._names]
        return lambda: _set_variables(values)

    def for_target(self, settings: Settings) -> Settings:
        return {name: settings[name] for name in self._names if name in settings}

    @contextmanager
    def applied(self, settings: Settings) -> Iterator[None]:
        """Put exactly these settings in force. It changes the environment, so a served program never uses it."""
        restore = self.saved()
        try:
            _set_variables((name, settings.get(name)) for name in self._names)
            yield
        finally:
            restore()


def _spelled(name: str) -> str | None:
    """A variable's value in one spelling; None for the default."""
    if name not in _OPTIONS:
        return os.environ.get(name) or None
    group, option = _OPTIONS[name]
    try:
        value = getattr(_GROUPS[group], option.name)
    except ValueError:  # FlyDSL minds an invalid value only if it reads the variable.
        return os.environ[name]
    return None if value == option.default else str(int(value) if isinstance(value, bool) else value)


def _set_variables(values: Iterable[tuple[str, str | None]]) -> None:
    for name, value in values:
        if value is not None and os.environ.get(name) != value:
            os.environ[name] = value
        elif value is None:
            os.environ.pop(name, None)


def same_numerics(first: Settings, second: Settings) -> bool:
    return _SAME_NUMERICS.issuperset(differing_settings(first, second))


def buildable(settings: Settings) -> Settings:
    """Leave out debug info, which would put source paths into a release."""
    return {name: value for name, value in settings.items() if name != _DEBUG_INFO}


def unsupported(settings: Settings) -> str | None:
    reserved = sorted(buildable(settings).keys() & SPEC.reserved_env.keys())
    return f"it sets {reserved[0]}, and {SPEC.reserved_env[reserved[0]]}" if reserved else None


# The first value of each LLVM option that has been set, and the present value of those that differ from that.
_llvm_defaults: dict[str, Any] = {}
_llvm_options: dict[str, Any] = {}
_setting_option = threading.Lock()


def watch_llvm_options() -> None:
    """Follow `with llvm_options(...)`, which FlyDSL's own cache key does not see."""

    def watch(setter: str) -> None:
        def set_option(name: str, value: Any) -> Any:
            with _setting_option:
                old = original(name, value)
                _llvm_options[name] = value
                if _llvm_defaults.setdefault(name, old) == value:
                    del _llvm_options[name]
                return old

        original = patch(private(flydsl, "_mlir._mlir_libs._mlirDialectsFly"), setter, set_option)

    def key_values(*arguments: Any) -> Any:
        return values(*arguments) + tuple(sorted(_llvm_options.items()))

    for kind in ("bool", "int", "str"):
        watch(f"set_llvm_option_{kind}")
    values = patch(jit_function, "_cache_invalidating_env_values", key_values)


def with_llvm_options(hints: Mapping[str, Any]) -> dict[str, Any]:
    """Add the LLVM options in force to a call's hints: the hint `llvm_options` has the same effect."""
    if not _llvm_options:
        return dict(hints)
    return {**hints, "llvm_options": _llvm_options | (hints.get("llvm_options") or {})}
