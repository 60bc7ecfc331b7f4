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
from build_farm.model.release import Shard, Variant
from build_farm.model.results import Finding, FindingStatus
from build_farm.model.targets import Target
from build_farm.model.values import agrees, value_key
from build_farm.runtime.catalog import Catalog
from build_farm.serving.host_functions import LIBRARY_CODE, has_host_module, names_library_code
from build_farm.serving.preflight import STALE, UNCHECKED, VariantFinding, compare_compiler, speed_note, worst
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.common.packages import toolchain_of
from build_farm.toolchains.triton import SPEC, identity, settings
from build_farm.toolchains.triton.front_end import Source
from build_farm.toolchains.triton.launches import kernels_in
from build_farm.toolchains.triton.serve.index import Index

Verdict = tuple[FindingStatus, str]

_VARIABLES = {"debug": "TRITON_DEBUG", "enable_fp_fusion": "TRITON_DEFAULT_FP_FUSION", "ptx_options": "PTXAS_OPTIONS"}
_LANGUAGE = ("triton.language", "triton.experimental.gluon.language")
_NO_DIGEST = "only its identity was compared, since a release of format 1 holds no digest of the IR"


def findings(catalog: Catalog, shards: Sequence[Shard]) -> Iterator[Finding]:
    yield compare_compiler(SPEC.title, toolchain_of("triton"), triton.__version__, catalog)
    by_name: dict[tuple[str, str], list[Shard]] = {}
    for shard in shards:
        by_name.setdefault((shard.kernel.module, shard.kernel.name), []).append(shard)
    # All imports come first, since any of them may change a setting, or make a kernel of another module.
    modules = {module: _imported(module) for module, _ in sorted(by_name)}
    live, now = _live_kernels(), settings.current(rescan=True)
    target = next(target for target in catalog.root.targets if target.name == shards[0].target)
    for (module, name), same_name in by_name.items():
        with identity.version(catalog.root.identity):
            current = {identity.identify(jit).digest: jit for jit in live.get((module, name), ())}
        built = {shard.kernel.source for shard in same_name}
        unbuilt = [jit for source, jit in current.items() if source not in built]
        comparison = _Settings([Index(catalog, shard) for shard in same_name], now, target)
        for index in comparison.indexes:
            shard, jit = index.shard, current.get(index.shard.kernel.source)
            absent = None if jit else _why_absent(shard, modules[module], unbuilt)
            for variant in shard.variants:
                verdicts = [absent or _compare_ir(jit, shard, variant, target), comparison.verdict(index, variant)]
                finding = worst([VariantFinding.of(shard, variant, *verdict) for verdict in verdicts])
                yield replace(finding, env=comparison.for_speed(variant))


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


class _Settings:
    """Compares the settings of this process with those of one kernel's variants."""

    def __init__(self, indexes: Sequence[Index], now: settings.Snapshot, target: Target) -> None:
        self.indexes = indexes
        self._knobs = now.by_backend[target.backend]
        self._options = {name: value for name, value in now.options.items() if name in indexes[0].shard.kernel.options}
        # The launches that some variant serves under these settings.
        self._served = {
            self._launch(index.shard, variant)
            for index in indexes
            for variant in index.shard.variants
            if not self._conflicts(index, variant)
        }

    def verdict(self, index: Index, variant: Variant) -> Verdict:
        built, conflicts = variant.specialization.knobs, self._conflicts(index, variant)
        # A program may change a setting around a launch, which is likely if it has variants for this value too.
        ours = [name for name in conflicts if name not in built or (name in self._knobs and not self._served)]
        if ours and self._launch(index.shard, variant) not in self._served:
            return "mismatch", f"its launches would miss: it was not built with this process's {listing(ours)}"
        if lacked := [name for name in conflicts if name in built]:
            values = listing(f"{name}={built[name]}" for name in lacked)
            return "unchecked", f"it was built with {values}, which the program must set before the launch"
        is_exact = bool(conflicts) or index.settings_cost(variant, self._knobs, exact=True) is not None
        return "ok", "" if is_exact else speed_note(differing_settings(built, self._knobs))

    def for_speed(self, variant: Variant) -> dict[str, str | None]:
        """The variant's value of each setting that differs here, and changes only speed."""
        built = variant.specialization.knobs
        names = (name for name in differing_settings(built, self._knobs) if _is_for_speed(name))
        return {name: built.get(name) for name in names if settings.is_portable(built.get(name, ""))}

    def _conflicts(self, index: Index, variant: Variant) -> list[str]:
        """The settings that keep this variant from serving a launch now."""
        specialization = variant.specialization
        options = index.shard.kernel.options | specialization.options
        names = [_VARIABLES[name] for name, value in self._options.items() if not agrees({name: value}, options)]
        if index.settings_cost(variant, self._knobs) is None:
            names += [name for name in differing_settings(specialization.knobs, self._knobs) if not _is_for_speed(name)]
        return names

    def _launch(self, shard: Shard, variant: Variant) -> str:
        options = {name: value for name, value in variant.specialization.options.items() if name not in self._options}
        return value_key((shard.kernel.source, variant.specialization.arguments, options))


def _is_for_speed(name: str) -> bool:
    return settings.same_numerics({}, {name: ""})
