"""FlyDSL's compiler, replaced by a lookup in the active releases. Its front end and its launch path stay."""

from collections.abc import Callable
from functools import cache
from typing import Any

from flydsl.compiler.jit_executor import CompiledArtifact

from build_farm._patch import patch, private
from build_farm.model.abi import HostLaunch
from build_farm.model.errors import CompileRefusedError, KnownFailureError, UsageError, WrongDeviceError
from build_farm.model.matching import EXACT
from build_farm.model.release import Dropped, Shard, Variant
from build_farm.runtime.catalog import Catalog, launch_of
from build_farm.serving.misses import Miss, decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.flydsl import compat, host_launcher, programs
from build_farm.toolchains.flydsl.launches import LaunchRequest, request_of
from build_farm.toolchains.flydsl.programs import Program
from build_farm.toolchains.flydsl.serve.explanations import COMPILER_CHECK, explain, line_for, settings_rank, shards_of

_get_func_exe = private(CompiledArtifact, "_get_func_exe")
_COUNTS = SESSION.counts
# By device, code object and launcher.
_artifacts: dict[tuple[int, str, str], CompiledArtifact] = {}


class _Counted:
    """Stands for an artifact, and adds each of its launches to a field of `Counts`."""

    def __init__(self, artifact: Any, counter: str) -> None:
        self._artifact, self._counter = artifact, counter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._artifact, name)

    def _get_func_exe(self) -> Callable[[Any], None]:
        launch, name = _get_func_exe(self._artifact), self._counter

        def counting(arguments: Any) -> None:
            setattr(_COUNTS, name, getattr(_COUNTS, name) + 1)
            launch(arguments)

        return counting


class _UnwindError(BaseException):
    """Carries a refused miss out of FlyDSL's MLIR context: explaining it traces again, which cannot nest."""


@cache
def install() -> None:
    if not compat.SUPPORTED:
        raise UsageError(f"{compat.UNSUPPORTED}.")
    programs.install(_compile_directly)
    compat.wrap_calls(_call)
    patch(compat.jit_function, "CompiledArtifact", _artifact_for)


def preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    """JIT the host launcher, which loads the code object. False if this FlyDSL could never launch it."""
    if COMPILER_CHECK.difference(catalog):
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


def _artifact_for(compiled: tuple[Any, str], *args: Any, **kwargs: Any) -> _Counted:
    """Replace FlyDSL's CompiledArtifact. `compiled` is what `lookup` returned: a module or artifact, and a counter."""
    module, counter = compiled
    is_stored = isinstance(module, CompiledArtifact)
    if not is_stored or kwargs.get("post_load_processors"):
        module = CompiledArtifact(module.ir if is_stored else module, *args, **kwargs)
    return _Counted(module, counter)


def _call(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
    reports: list[Callable[[], None]] = []

    def lookup(program: Program) -> tuple[Any, str]:
        """Replace the compiler. FlyDSL calls this only for a program that this process has not launched yet."""
        request = request_of(jit, args, kwargs)
        line = cache(lambda: line_for(request, program))
        result = find(request, program)
        if isinstance(result, tuple):
            if SESSION.policy.record:
                reports.append(lambda: SESSION.record(line()))
            return result
        miss = Miss([request.kernel.module], line, lambda: explain(request, program, line()), result)
        if miss.refused and not miss.known_failure:
            raise _UnwindError(miss)
        decide_miss(miss, count_compile=False)
        reports.append(miss.report_compiled)
        return program.lower(), miss.counter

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
    for catalog, shard in (pair for pair in shards if not COMPILER_CHECK.difference(pair[0])):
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
    decide_miss(Miss((), lambda: None, lambda: error), count_compile=False)
    return program.lower()
