"""Preflight: compares this machine's Triton, settings and kernels with a release's. It imports users' modules."""

import gc
import importlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
from msgspec.structs import replace

from build_farm.model.errors import NotImportableError, listing
from build_farm.model.matching import differing_settings
from build_farm.model.recording import is_recorded_copy
from build_farm.model.release import Shard, Variant
from build_farm.model.results import Finding
from build_farm.model.targets import Target
from build_farm.runtime.catalog import Catalog
from build_farm.serving.host_functions import LIBRARY_CODE, has_host_module, names_library_code
from build_farm.serving.preflight import STALE, UNCHECKED, Verdict
from build_farm.serving.settings_check import SettingsCheck
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.triton import identity, settings
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.launches import kernels_in
from build_farm.toolchains.triton.serve.index import Index, compiler_check

_LANGUAGE = ("triton.language", "triton.experimental.gluon.language")
_NO_DIGEST = "only its identity was compared, since a release of format 1 holds no digest of the IR"
_COPY: Verdict = ("unchecked", "it was built from a recording's copy of its source. Run `check` on the program")
_GENERATED: Verdict = ("unchecked", "each is compared with its recorded source when the program generates it")


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield compiler_check().finding(catalog)
    by_name: dict[tuple[str, str], list[Shard]] = {}
    for shard in shards:
        by_name.setdefault((shard.kernel.module, shard.kernel.name), []).append(shard)
    # All imports come first, since any of them may change a setting, or make a kernel of another module.
    modules = {module: _imported(module) for module, _ in sorted(by_name) if not is_recorded_copy(module)}
    live, now = _live_kernels(), settings.current(rescan=True)
    target = next(target for target in catalog.root.targets if target.name == shards[0].target)
    for (module, name), same_name in by_name.items():
        with identity.version(catalog.root.identity):
            current = {identity.identify(jit).digest: jit for jit in live.get((module, name), ())}
        built = {shard.kernel.source for shard in same_name}
        unbuilt = [jit for source, jit in current.items() if source not in built]
        check = _settings_check(catalog, same_name, now, target)
        for shard in same_name:
            jit = current.get(shard.kernel.source)
            absent = (
                _COPY if is_recorded_copy(module) else None if jit else _why_absent(shard, modules[module], unbuilt)
            )
            for variant in shard.variants:
                if absent is _COPY and variant.origins[0].direct:  # A model has hundreds, so they share one finding.
                    yield replace(check.finding(shard, variant, _GENERATED), subject="generated kernels")
                else:
                    yield check.finding(shard, variant, absent or _compare_ir(jit, shard, variant, target))


def _imported(module: str) -> ModuleType | BaseException:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return error


def _live_kernels() -> dict[tuple[str, str], list[Any]]:
    """Every kernel of this process by its module and name, whatever wraps or holds it."""
    gc.unfreeze()  # Frozen objects are not listed.
    gc.collect()
    kernels: dict[tuple[str, str], list[Any]] = {}
    for item in gc.get_objects():
        if issubclass(type(item), triton.JITFunction):  # `isinstance` would wake lazy proxies.
            kernels.setdefault((item.__module__, getattr(item, "__name__", "")), []).append(item)
    return kernels


def _why_absent(shard: Shard, module: ModuleType | BaseException, unbuilt: Sequence[Any]) -> Verdict:
    """No live kernel has the shard's identity. `unbuilt` are those of its name that the release does not hold."""
    is_traced = bool(shard.calls)
    if isinstance(module, BaseException):
        if isinstance(module, ModuleNotFoundError) and has_host_module(shard):
            return "unchecked", UNCHECKED
        return "mismatch", f"cannot be imported ({type(module).__name__}: {module}); check PYTHONPATH"
    # A factory's other product says nothing about this one, unless a manifest could have named it.
    named = [] if is_traced else [jit for _, jit in kernels_in(module)]
    for jit in unbuilt:
        is_top_level = "<locals>" not in jit.fn.__qualname__ and jit.fn.__globals__ is vars(module)
        if is_top_level or any(jit is other for other in named):
            return "mismatch", STALE
    file = Path(getattr(module, "__file__", None) or "")
    is_defined = file.is_file() and f"def {shard.kernel.name}(".encode() in file.read_bytes()
    return ("unchecked", UNCHECKED) if is_traced or is_defined else ("mismatch", "the module has no such kernel")


def _compare_ir(jit: Any, shard: Shard, variant: Variant, target: Target) -> Verdict:
    specialization = variant.specialization
    if not variant.built.ir_digest:
        return "ok", _NO_DIGEST
    # Host code may pass an object that cannot be made again from its stored form. A manifest cannot.
    is_traced = any(origin.kind == "call" for origin in variant.origins)
    other_constants: Verdict = ("unchecked", "a constexpr is made at run time") if is_traced else ("mismatch", STALE)
    with settings.applied(specialization.knobs, target.backend):
        try:
            if names_library_code(specialization, import_object, _LANGUAGE):
                return "unchecked", LIBRARY_CODE
            source = Source.stored(jit, shard.kernel, specialization, {})
        except NotImportableError:
            return other_constants
        except KeyError:
            return "unchecked", "the release does not say where its `extern_libs` are"
        if not source.has_its_constants():
            return other_constants
        if source.ir_digest(target) == variant.built.ir_digest:
            return "ok", ""
        if names := differing_settings(specialization.knobs, settings.current().by_backend[target.backend]):
            return "unchecked", f"its IR cannot be compared without the build's {listing(names)}"
    return "mismatch", STALE


def _settings_check(catalog: Catalog, shards: Sequence[Shard], now: settings.Snapshot, target: Target) -> SettingsCheck:
    indexes, knobs = {id(shard): Index(catalog, shard) for shard in shards}, now.by_backend[target.backend]
    variables, known = now.variables_of_options, shards[0].kernel.options
    options = {variables[name]: {name: value} for name, value in now.options.items() if name in known}

    def cost(shard: Shard, variant: Variant) -> int | None:
        return indexes[id(shard)].settings_cost(variant, knobs)

    return SettingsCheck(shards, knobs, cost, settings.same_numerics, options)
