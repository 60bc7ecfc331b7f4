"""The config of each of Inductor's kernels: pinned from a release, or else recorded at its first launch.

Inductor compiles every candidate, mostly in its workers. Only the winner is recorded, by the process that launches it.
So it does not matter whether the workers have our hooks: torch gives them a PYTHONPATH of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import MethodType
from typing import Any

from build_farm._patch import patch, private
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import LaunchError
from build_farm.model.recording import NEWEST_RECORDING_FORMAT, Line
from build_farm.model.values import Config
from build_farm.serving.misses import Miss, decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.inductor import compat
from build_farm.toolchains.inductor.serve.policy import MODULE, NAME, is_refused, is_timing_refused, refuse
from build_farm.toolchains.triton import constants, launches
from build_farm.toolchains.triton.serve import guards
from build_farm.toolchains.triton.serve.direct import DirectCompile, KernelForTarget, target_of

# Keys that we add to a tuner's `inductor_meta`.
_CANDIDATES, _IS_PINNED = "build_farm_candidates", "build_farm_is_pinned"
# The winners of this process, by kernel and `when`. Two graphs that share a kernel must not record two.
_RECORDED: dict[tuple[str, str, str], Config] = {}


class _Tuning:
    """One `CachingAutotuner`: a kernel, its argument types and its candidates."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._target = target_of(tuner.device_props.type, tuner.device_props.cc)

    @cached_property
    def _written(self) -> Any:
        return compat.as_written(self._tuner)

    @cached_property
    def _known(self) -> KernelForTarget:
        return KernelForTarget.of(self._written.fn, self._target)

    @cached_property
    def _when(self) -> Config:
        """All that the choice depends on beside the kernel and the GPU. Ranks share it."""
        tuner, meta = self._written, self._written.inductor_meta
        inputs = {name: value for name, value in tuner.triton_meta.items() if name != "device"}
        facts = (inputs, tuner.size_hints, meta.get(_CANDIDATES), bool(meta.get("coordinate_descent_tuning")))
        return {"inductor": hex_of(fingerprint(repr(facts)))[:16]}

    def pin_from_release(self) -> bool:
        winners = (winner for index in self._known.indexes for winner in index.shard.winners)
        if winner := next((winner for winner in winners if winner.when == self._when), None):
            self._pin(winner.config)
            self._tuner.inductor_meta[_IS_PINNED] = True
            if SESSION.policy.record:
                self._record(self._tuner.configs[0])
        return winner is not None

    def _pin(self, config: Config) -> None:
        compat.pin(self._tuner, {name: constants.decode(value) for name, value in config.items()})

    def miss(self) -> Miss:
        def explain() -> LaunchError:
            return self._known.why_stale() or self._known.refusal("has no winner for these types and sizes")

        def line() -> Line:
            why = "torch.compile generates it, so only `record` can keep it"
            return launches.unservable_line(f"{NAME}:{self._tuner.fn.__name__}", self._target.name, why)

        return Miss([MODULE], line, explain, kernel=f"{NAME}:{self._tuner.fn.__name__}")

    def launch_first(self, *args: Any, **kwargs: Any) -> Any:
        """Launch a kernel that no release has pinned, if the policy permits that, and record what wins."""
        tuner = self._tuner
        if not is_refused() and is_timing_refused() and compat.would_time(tuner):
            refuse(f"torch.compile would time {self._known}, and autotuning is forbidden. Record it, to pin a winner.")
        decide_miss(miss := self.miss())
        del tuner.run
        if SESSION.catalogs and not miss.allowed:
            SESSION.log_miss(miss.line(), str(miss.explain()))
        if not SESSION.policy.record:
            return tuner.run(*args, **kwargs)
        key = (self._target.name, self._known.identity.digest, self._when["inductor"])
        if key in _RECORDED:
            self._pin(_RECORDED[key])
        result = tuner.run(*args, **kwargs)
        _RECORDED[key] = self._record(tuner.launchers[0].config)
        return result

    def _record(self, config: Any) -> Config:
        source, options = compat.compile_arguments(self._tuner, config)
        line = DirectCompile(source, self._target, options, SESSION.record_source).line
        winner = {name: constants.encode(value) for name, value in sorted(compat.config_dict(config).items())}
        if line.unservable:
            SESSION.record(launches.unservable_line(f"{NAME}:{source.name}", line.target, line.unservable))
        else:
            SESSION.record(line)
            what = (NEWEST_RECORDING_FORMAT, line.kernel, line.target)
            SESSION.record(Line(*what, when=self._when, winner=winner, direct=True))
        return winner


def install(heuristics: Any) -> None:
    def check_autotune_cache(configs: Any, filename: Any, inductor_meta: Any) -> Any:
        """Note the candidates before this machine's cache of winners narrows them."""
        inductor_meta[_CANDIDATES] = repr(list(map(compat.config_dict, configs)))
        return check_cache(configs, filename, inductor_meta)

    def precompile(tuner: Any, warm_cache_only: bool = False, *args: Any, **kwargs: Any) -> None:
        # `warm_cache_only` marks a compile worker, to which no served kernel is sent.
        is_new = not (warm_cache_only or tuner.launchers or tuner.inductor_meta.get(_IS_PINNED))
        if is_new and tuner.device_props.type in ("cuda", "hip") and not _prepare(tuner):
            return
        compile_all(tuner, warm_cache_only, *args, **kwargs)

    def precompile_config(tuner: Any, config: Any) -> Any:
        if tuner.inductor_meta.get(_IS_PINNED):
            return compile_one(tuner, config)
        if is_refused():
            decide_miss(_Tuning(tuner).miss())
        with _permitted():
            return compile_one(tuner, config)

    tuner_class = private(heuristics, "CachingAutotuner")
    check_cache = patch(heuristics, "check_autotune_cache", check_autotune_cache)
    compile_all = patch(tuner_class, "precompile", precompile)
    compile_one = patch(tuner_class, "_precompile_config", precompile_config)


def _prepare(tuner: Any) -> bool:
    """Pin a tuner, or else watch for its first launch. Return whether to compile it now.

    A graph may hold a kernel that it never launches, and that no recording has. So a miss waits for the launch.
    """
    if hasattr(tuner, "_build_farm_tuning"):  # Its first launch compiles it, or it has been given a recorded winner.
        return not is_refused()
    tuner._build_farm_tuning = tuning = _Tuning(tuner)
    if SESSION.catalogs and not tuner.compile_results and tuning.pin_from_release():
        return True
    tuner.run = MethodType(_first_run, tuner)  # On the instance, so that later launches cost nothing.
    return not is_refused()


def _first_run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    is_trial = kwargs.get("benchmark_run") or compat.is_generating_code()
    if (is_trial and not is_refused()) or "run" not in vars(tuner):
        return type(tuner).run(tuner, *args, **kwargs)
    return tuner._build_farm_tuning.launch_first(*args, **kwargs)


@contextmanager
def _permitted() -> Iterator[None]:
    token = guards.LAUNCHING.set(True)
    try:
        yield
    finally:
        guards.LAUNCHING.reset(token)
