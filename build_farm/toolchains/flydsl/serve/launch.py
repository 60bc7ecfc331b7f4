"""FlyDSL's compiler, replaced by a lookup in the active releases. Its front end and its launch path stay."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from flydsl.compiler.jit_executor import CompiledArtifact

from build_farm._patch import patch, private
from build_farm.model.abi import HostLaunch
from build_farm.model.errors import CompileRefusedError, KnownFailureError, MissError, UsageError, WrongDeviceError
from build_farm.model.matching import EXACT
from build_farm.model.release import Dropped, Shard, Variant
from build_farm.runtime.catalog import Catalog, launch_of
from build_farm.serving.misses import Miss, decide_miss, shapes_of
from build_farm.serving.session import SESSION
from build_farm.toolchains.flydsl import compat, host_launcher, programs
from build_farm.toolchains.flydsl.launches import LaunchRequest, request_of
from build_farm.toolchains.flydsl.programs import Program
from build_farm.toolchains.flydsl.serve.explanations import COMPILER_CHECK, explain, line_for, settings_rank, shards_of

_get_func_exe = private(CompiledArtifact, "_get_func_exe")
# By device, code object and launcher.
_artifacts: dict[tuple[int, str, str], CompiledArtifact] = {}


class _Counted:
    """Stands for an artifact, and counts each of its launches."""

    def __init__(self, artifact: Any, kernel: str, counter: str) -> None:
        self._artifact, self._kernel = artifact, kernel
        self._count = SESSION.statistics.counter(kernel, counter)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._artifact, name)

    def _get_func_exe(self) -> Callable[[Any], None]:
        with SESSION.statistics.loading(self._kernel):
            launch, count = _get_func_exe(self._artifact), self._count

        def counting(arguments: Any) -> None:
            count()
            launch(arguments)

        return counting


class _UnwindError(BaseException):
    """Carries a refused miss out of FlyDSL's MLIR context: explaining it traces again, which cannot nest."""


class _TimingRefusedError(BaseException):
    """Passes through FlyDSL's autotuner, which takes any Exception for a config that failed."""


@cache
def install() -> None:
    if not compat.SUPPORTED:
        raise UsageError(f"{compat.UNSUPPORTED}.")
    programs.install(_compile_directly)
    compat.wrap_calls(_call)
    patch(compat.jit_function, "CompiledArtifact", _artifact_for)

    def bench_if_permitted(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if SESSION.policy.no_autotune:
            raise _TimingRefusedError
        return bench(tuner, *args, **kwargs)

    def call(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return tune(tuner, *args, **kwargs)
        except _TimingRefusedError:
            why = "would time its configs, and autotuning is forbidden. Ship FlyDSL's own autotune cache."
            raise MissError(f"A FlyDSL kernel {why}") from None

    autotuner = importlib.import_module("flydsl.autotune").Autotuner
    bench, tune = patch(autotuner, "_bench_one", bench_if_permitted), patch(autotuner, "__call__", call)


def preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    """JIT the host launcher, which loads the code object. False if this FlyDSL could never launch it."""
    if COMPILER_CHECK.difference(catalog.root):
        return False
    _get_func_exe(_stored(catalog, shard, variant, device))
    return True


def _stored(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> CompiledArtifact:
    launch = launch_of(variant, HostLaunch)
    key = (device, variant.built.digest, launch.launcher)
    if key not in _artifacts:
        text = host_launcher.join(launch.launcher, catalog.code(variant.built, shard.target))
        # An object that links libraries needs an explicit load, which FlyDSL does only with this flag.
        _artifacts.setdefault(
            key, CompiledArtifact(text, launch.entry, uses_explicit_module="#fly.explicit_module" in text)
        )
    return _artifacts[key]


def _artifact_for(compiled: tuple[Any, str, str], *args: Any, **kwargs: Any) -> _Counted:
    """Replace FlyDSL's CompiledArtifact. `compiled` has the module or artifact, its kernel, and the counter."""
    module, kernel, counter = compiled
    is_stored = isinstance(module, CompiledArtifact)
    if not is_stored or kwargs.get("post_load_processors"):
        module = CompiledArtifact(module.ir if is_stored else module, *args, **kwargs)
    return _Counted(module, kernel, counter)


def _call(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
    reports: list[Callable[[], None]] = []

    def lookup(program: Program) -> tuple[Any, str, str]:
        """Replace the compiler. FlyDSL calls this only for a program that this process has not launched yet."""
        request = request_of(jit, args, kwargs)
        line = cache(lambda: line_for(request, program))
        name, result = str(request.kernel), find(request, program)
        if isinstance(result, tuple):
            if SESSION.policy.record:
                reports.append(lambda: SESSION.record(line()))
            return result[0], name, result[1]
        shapes = shapes_of(request.call.arguments.items())
        miss = Miss(
            [request.kernel.module], line, lambda: explain(request, program, line()), result, kernel=name, shapes=shapes
        )
        if miss.refused and not miss.known_failure:
            raise _UnwindError(miss)
        decide_miss(miss, count_compile=False)
        reports.append(miss.report_compiled)
        return program.lower(), name, miss.counter

    if SESSION.catalogs:
        SESSION.context  # noqa: B018  A launch starts the driver anyway, and then no other process need be asked.
    token = programs.HANDLER.set(lookup)
    try:
        result = proceed()
    except _UnwindError as unwound:
        return decide_miss(*unwound.args)
    finally:
        programs.HANDLER.reset(token)
    for report in reports:
        report()
    return result


def find(request: LaunchRequest, program: Program) -> tuple[CompiledArtifact, str] | KnownFailureError | None:
    """Return the artifact that serves a program, and the counter for its launches."""
    try:
        shards = shards_of(request)
    except WrongDeviceError:
        return None
    if SESSION.catalogs and SESSION.policy.preload:
        SESSION.preload_once(SESSION.context.device())
    matches: list[tuple[int, Catalog, Shard, Variant]] = []
    failure = None
    for catalog, shard in (pair for pair in shards if not COMPILER_CHECK.difference(pair[0].root)):
        asked: tuple[Variant | Dropped, ...] = (*shard.variants, *shard.dropped)
        for item in (item for item in asked if item.specialization.program == program.digest):
            if (rank := settings_rank(catalog, shard, item.specialization.knobs, program.knobs)) is None:
                continue
            if isinstance(item, Variant):
                # With the same IR and settings, another digest means that FlyDSL's passes have been replaced.
                if rank != EXACT or item.built.ir_digest in ("", program.ir_digest):
                    matches.append((rank, catalog, shard, item))
            elif item.substitute:
                # A launcher computes its own grid, so a fallback can replace the variant that failed.
                key = item.substitute.key
                matches += [(rank, catalog, shard, v) for v in shard.variants if v.specialization.key == key]
            elif not failure:
                failure = catalog.known_failure(f"{request.kernel} on {shard.target}", item)
    if not matches:
        return failure
    rank, catalog, shard, variant = min(matches, key=lambda match: match[0])
    return _stored(catalog, shard, variant, SESSION.context.device()), "hits" if rank == EXACT else "inexact_hits"


def _compile_directly(program: Program) -> Any:
    error = CompileRefusedError(
        "FlyDSL's compiler was called directly, and a release is active. Set on_miss to `compile`."
    )
    decide_miss(Miss((), lambda: None, lambda: error, kernel="flydsl"), count_compile=False)
    return program.lower()
