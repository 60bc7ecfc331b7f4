"""FlyDSL's compiler, replaced by a lookup in the active releases. Its front end and its launch path stay."""

from collections.abc import Callable
from functools import cache
from typing import Any

from flydsl.compiler.jit_executor import CompiledArtifact

from build_farm._patch import patch, private
from build_farm.model.abi import HostLaunch
from build_farm.model.errors import CompileRefusedError, KnownFailureError, UsageError, WrongDeviceError
from build_farm.model.release import Shard, Variant
from build_farm.runtime.catalog import Catalog, launch_of
from build_farm.serving.misses import Miss, decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.flydsl import compat, host_launcher, programs
from build_farm.toolchains.flydsl.launches import Request, request_of
from build_farm.toolchains.flydsl.programs import Program
from build_farm.toolchains.flydsl.serve.explanations import explain, line_for, shards_of

_get_func_exe = private(CompiledArtifact, "_get_func_exe")
_COUNTS = SESSION.counts
# By device, code object and launcher.
_artifacts: dict[tuple[int, str, str], "_Artifact"] = {}


class _Artifact(CompiledArtifact):  # type: ignore[misc]
    """An artifact that adds each of its launches to a field of `Counts`."""

    counter = "hits"

    def _get_func_exe(self) -> Callable[[Any], None]:
        launch, name = _get_func_exe(self), self.counter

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
    if catalog.built_with("flydsl") != compat.VERSION:
        return False
    _stored(catalog, shard, variant, device)._get_func_exe()
    return True


def _stored(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> _Artifact:
    launch = launch_of(variant, HostLaunch)
    key = (device, variant.built.digest, launch.launcher)
    if key not in _artifacts:
        text = host_launcher.join(launch.launcher, catalog.code(variant.built, shard.target))
        # An object that links libraries needs an explicit load, which FlyDSL does only with this flag.
        _artifacts.setdefault(key, _Artifact(text, launch.entry, uses_explicit_module="#fly.explicit_module" in text))
    return _artifacts[key]


def _artifact_for(compiled: tuple[Any, str], *args: Any, **kwargs: Any) -> _Artifact:
    """Replace FlyDSL's CompiledArtifact. `compiled` is what `lookup` returned: a module or artifact, and a counter."""
    module, counter = compiled
    if isinstance(module, _Artifact) and not kwargs.get("post_load_processors"):
        return module
    artifact = _Artifact(module.ir if isinstance(module, _Artifact) else module, *args, **kwargs)
    artifact.counter = counter
    return artifact


def _call(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
    reports: list[Callable[[], None]] = []

    def lookup(program: Program) -> tuple[Any, str]:
        """Replace the compiler. FlyDSL calls this only for a program that this process has not launched yet."""
        request = request_of(jit, args, kwargs)
        line = cache(lambda: line_for(request, program))
        result = _find(request, program)
        if isinstance(result, _Artifact):
            if SESSION.policy.record:
                reports.append(lambda: SESSION.record(line()))
            return result, "hits"
        miss = Miss([request.kernel.module], line, lambda: explain(request, program, line()), result)
        if miss.refused and not miss.known_failure:
            raise _UnwindError(miss)
        decide_miss(miss, count_compile=False)
        reports.append(miss.report_compiled)
        return program.lower(), miss.counter

    token = programs.TAKER.set(lookup)
    try:
        result = proceed()
    except _UnwindError as unwound:
        return decide_miss(*unwound.args)
    finally:
        programs.TAKER.reset(token)
    for report in reports:
        report()
    return result


def _find(request: Request, program: Program) -> _Artifact | KnownFailureError | None:
    try:
        shards = shards_of(request)
    except WrongDeviceError:
        return None
    if SESSION.catalogs and SESSION.policy.preload:
        SESSION.preload_once(SESSION.context.device())
    wanted, failure = program.digest, None
    for catalog, shard in shards:
        dropped = next((item for item in shard.dropped if item.specialization.program == wanted), None)
        # A launcher computes its own grid, so a fallback can replace the variant that failed.
        served = dropped.substitute.program if dropped and dropped.substitute else wanted
        if variant := next((item for item in shard.variants if item.specialization.program == served), None):
            return _stored(catalog, shard, variant, SESSION.context.device())
        if dropped and not failure:
            failure = catalog.known_failure(f"{request.kernel} on {shard.target}", dropped)
    return failure


def _compile_directly(program: Program) -> Any:
    error = CompileRefusedError(
        "FlyDSL's compiler was called directly, and a release is active. Set on_miss to `compile`."
    )
    decide_miss(Miss((), lambda: None, lambda: error), count_compile=False)
    return program.lower()
