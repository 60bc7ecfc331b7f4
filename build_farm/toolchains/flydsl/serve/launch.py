"""FlyDSL's compiler, replaced by a look-up in the active releases. Its front end and its launch path stay."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from flydsl.compiler.jit_executor import CompiledArtifact

from build_farm.model.abi import HostLaunch
from build_farm.model.errors import CompileRefusedError, LaunchError, UsageError, WrongDeviceError
from build_farm.model.recording import Line
from build_farm.model.release import Shard, Variant
from build_farm.runtime.catalog import Catalog
from build_farm.serving.session import SESSION
from build_farm.toolchains.flydsl import compat, host_launcher, programs
from build_farm.toolchains.flydsl.launches import Request, request_of
from build_farm.toolchains.flydsl.programs import Program
from build_farm.toolchains.flydsl.serve import misses

_COUNTS = SESSION.counts
# By device, code object and launcher.
_artifacts: dict[tuple[int, str, str], "_Artifact"] = {}


class _Artifact(CompiledArtifact):  # type: ignore[misc]
    """It counts its launches, under the name that `counted` gives."""

    counted = "hits"

    def _get_func_exe(self) -> Callable[[Any], None]:
        launch, name = super()._get_func_exe(), self.counted

        def counting(arguments: Any) -> None:
            setattr(_COUNTS, name, getattr(_COUNTS, name) + 1)
            launch(arguments)

        return counting


class _MissedError(BaseException):
    """It carries a miss out of FlyDSL's MLIR context, inside which no other function can be traced."""


@cache
def install() -> None:
    if not compat.SUPPORTED:
        raise UsageError(f"{compat.UNSUPPORTED}.")
    programs.install(_uncalled)
    compat.wrap_calls(_call)
    compat.jit_function.CompiledArtifact = _artifact_for


def preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    """JIT the host launcher, which loads the code object. False if this FlyDSL could never launch it."""
    if catalog.built_with("flydsl") != compat.VERSION:
        return False
    _stored(catalog, shard, variant, device)._get_func_exe()
    return True


def _stored(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> _Artifact:
    launch = variant.built.launch
    assert isinstance(launch, HostLaunch)
    key = (device, variant.built.digest, launch.launcher)
    if key not in _artifacts:
        text = host_launcher.join(launch.launcher, catalog.code(variant.built, shard.target))
        # An object that links libraries is loaded by a call of its own, which FlyDSL makes only if told to.
        _artifacts.setdefault(key, _Artifact(text, launch.entry, uses_explicit_module="#fly.explicit_module" in text))
    return _artifacts[key]


def _artifact_for(taken: tuple[Any, str], *args: Any, **kwargs: Any) -> _Artifact:
    """FlyDSL passes on what stood for the compiled module: an artifact or a module, and how to count it."""
    module, counted = taken
    if isinstance(module, _Artifact) and not kwargs.get("post_load_processors"):
        return module
    artifact = _Artifact(module.ir if isinstance(module, _Artifact) else module, *args, **kwargs)
    artifact.counted = counted
    return artifact


def _call(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
    # FlyDSL asks for a program only if this process has not launched it yet.
    taken: list[tuple[Request, Program, str]] = []

    def take(program: Program) -> tuple[Any, str]:
        request = request_of(jit, args, kwargs)
        if artifact := _find(request, program):
            taken.append((request, program, "hits"))
            return artifact, "hits"
        counted = "allowed" if SESSION.policy.allows(request.kernel.module) else "misses"
        taken.append((request, program, counted))
        if counted == "misses" and SESSION.policy.strict:
            raise _MissedError
        return program.lower(), counted

    token = programs.TAKER.set(take)
    try:
        result = proceed()
    except _MissedError:
        _COUNTS.misses += 1
        line, error = _miss(*taken[-1][:2])
        SESSION.log_miss(line, None)
        raise error from None
    finally:
        programs.TAKER.reset(token)
    for request, program, counted in taken:
        if counted == "misses" and SESSION.catalogs:
            line, error = _miss(request, program)
            SESSION.log_miss(line, str(error))
        if SESSION.policy.record:
            SESSION.record(misses.line_for(request, program))
    return result


def _shards(request: Request) -> Iterator[tuple[Catalog, Shard]]:
    """Raises WrongDeviceError."""
    for catalog, ref in SESSION.shards_for(SESSION.context.device()) if SESSION.catalogs else ():
        if ref.source == request.kernel.source:
            yield catalog, catalog.shard(ref)


def _find(request: Request, program: Program) -> _Artifact | None:
    try:
        shards = list(_shards(request))
    except WrongDeviceError:
        return None
    if SESSION.catalogs and SESSION.policy.preload:
        SESSION.preload_once(SESSION.context.device())
    wanted, dropped = program.digest, None
    for catalog, shard in shards:
        own = next((item for item in shard.dropped if item.specialization.program == wanted), None)
        # A launcher works out its own grid, so a fallback can serve in the place of what failed.
        served = own.substitute.program if own and own.substitute else wanted
        if variant := next((item for item in shard.variants if item.specialization.program == served), None):
            return _stored(catalog, shard, variant, SESSION.context.device())
        dropped = dropped or (own and catalog.known_failure(f"{request.kernel} on {shard.target}", own))
    if dropped:  # Whatever the policy: compiling this one could take the process down.
        _COUNTS.misses += 1
        raise dropped
    return None


def _miss(request: Request, program: Program) -> tuple[Line, LaunchError]:
    line = misses.line_for(request, program)
    try:
        return line, misses.explain(request, program, line, list(_shards(request)))
    except WrongDeviceError as error:
        return line, WrongDeviceError(f"{request.kernel} cannot be served: {error}")


def _uncalled(program: Program) -> Any:
    if SESSION.policy.strict:
        _COUNTS.misses += 1
        raise CompileRefusedError(
            "FlyDSL's compiler was called directly, and a release is active. Set on_miss to `compile`."
        )
    return program.lower()
