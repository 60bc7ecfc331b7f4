"""Whether Inductor may compile or time anything, and the miss if it may not."""

from build_farm.model.errors import CompileRefusedError
from build_farm.model.recording import Line
from build_farm.serving.misses import Miss, decide_miss
from build_farm.serving.session import SESSION

# As `--allow` sees the modules that Inductor generates.
MODULE = "torch._inductor.runtime.compile_tasks.generated"
# In counts, and in the lines of a miss log.
NAME = "torch._inductor"
_ALLOW = f"To permit that, run with `--allow {NAME}`."
_SERVE_GRAPH = "Record this graph, and serve it from a signed release or with `--allow-host-code`."


def is_refused() -> bool:
    return SESSION.policy.strict and not SESSION.policy.allows(MODULE)


def is_timing_refused() -> bool:
    return (SESSION.policy.strict or SESSION.policy.no_autotune) and not SESSION.policy.allows(MODULE)


def miss_of(message: str, line: Line | None) -> Miss:
    return Miss([MODULE], lambda: line, lambda: CompileRefusedError(f"{message} {_ALLOW}"), kernel=NAME)


def refuse(message: str) -> None:
    """Count a miss and raise it, whatever `on_miss` says."""
    error = CompileRefusedError(f"{message} {_ALLOW}")
    decide_miss(Miss([MODULE], lambda: None, lambda: error, error, kernel=NAME))


def refuse_without_graph(work: str) -> None:
    """Refuse work that a graph entry would have avoided."""
    refuse(f"torch.compile would {work}, since no graph entry serves this graph. {_SERVE_GRAPH}")
