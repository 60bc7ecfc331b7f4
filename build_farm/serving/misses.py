"""Where a miss is decided (`decide_miss`), and the errors that explain one. Every toolchain uses these."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from build_farm.model.encoding import fingerprint, hex_of, is_digest
from build_farm.model.errors import (
    LaunchError,
    MissError,
    StaleKernelError,
    WrongDeviceError,
    listing,
)
from build_farm.model.matching import Mismatch, differing_settings, match
from build_farm.model.recording import Line
from build_farm.model.release import Shard
from build_farm.model.values import Config, element_of, show_config, show_value, value_key
from build_farm.model.variants import Kernel, Specialization
from build_farm.runtime.catalog import Catalog
from build_farm.serving.session import SESSION


class Miss:
    """A launch or a compile that no active release serves. `modules` are the names of its kernel's module.

    The recording's line and the explanation can be slow to make, so they are made only if needed.
    """

    def __init__(
        self,
        modules: Sequence[str],
        line: Callable[[], Line | None],
        explain: Callable[[], LaunchError],
        known_failure: MissError | None = None,
        *,
        kernel: str = "",
        shapes: Mapping[str, str] = {},
        exceeds_limits: bool = False,
    ) -> None:
        self.kernel = kernel or next(iter(modules), "")
        self.shapes = shapes
        # The known failure is that it does not fit the GPU.
        self.exceeds_limits = exceeds_limits
        self.line, self.explain, self.known_failure = cache(line), cache(explain), known_failure
        self.allowed = any(map(SESSION.policy.allows, modules))
        # Compiling a known failure could crash the process, so no policy permits it.
        self.refused = known_failure is not None or (SESSION.policy.strict and not self.allowed)
        # The field of `Counts` that it adds to.
        self.counter = "allowed" if self.allowed and not self.refused else "misses"

    def report_compiled(self) -> None:
        """Record and log the miss. Call it once the compile has succeeded, so that no manifest gets a bad config."""
        if SESSION.policy.record:
            SESSION.record(self.line())
        if SESSION.catalogs and not self.allowed:
            SESSION.log_miss(self.line(), str(self.explain()), shapes=self.shapes)


def decide_miss(miss: Miss, *, count_compile: bool = True) -> None:
    """Count a miss, and then either log it and raise, or return to permit the compile.

    A caller that counts the compiled kernel's launches itself turns `count_compile` off.
    """
    if miss.refused or count_compile:
        SESSION.statistics.counter(miss.kernel, miss.counter)()
    if miss.refused:
        if not miss.known_failure:
            SESSION.log_miss(miss.line(), shapes=miss.shapes)
        error = miss.known_failure or miss.explain()
        raise type(error)(*error.args) from None  # A copy, since an error's traceback grows with each raise.


def shapes_of(arguments: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Describe a launch's tensors and integers for the miss log. A tensor's values are never read."""
    shapes = {}
    for name, value in arguments:
        if hasattr(value, "dtype") and hasattr(value, "data_ptr"):
            shapes[name] = f"{element_of(value.dtype) or value.dtype}{list(getattr(value, 'shape', ()))}"
        elif type(value) is int:
            shapes[name] = str(value)
    return shapes


def no_winner(what: str, when: Config, configs: int) -> MissError:
    return MissError(
        f"{what} would time {configs} configs, and autotuning is forbidden: no winner is pinned for "
        f"{show_config(when) or 'this launch'}. Record the program on a GPU, and give the recording to the manifest, "
        "as an entry or under `winners`."
    )


def wrong_device(what: str, why: object) -> WrongDeviceError:
    return WrongDeviceError(f"{what} cannot be served: {why}")


def stale_compiler(what: str, catalog: Catalog, title: str, built: str | None, installed: str) -> StaleKernelError:
    why = f"{catalog} was built with {title} {built}, and this is {installed}"
    return StaleKernelError(f"{what} is stale: {why}. Build with this {title}, or install that one.")


def stale_source(what: str, catalog: Catalog) -> StaleKernelError:
    why = f"its source, a helper or a value that it reads has changed since {catalog} was built"
    return StaleKernelError(f"{what} is stale: {why}. Build again.")


def stale_copy(what: str, catalog: Catalog) -> StaleKernelError:
    why = f"its source, or a value that its factory gave it, differs from those recorded for {catalog}"
    return StaleKernelError(f"{what} is stale: {why}. Record and build again.")


def stale_ir(what: str, catalog: Catalog, gaps: Sequence[str]) -> StaleKernelError:
    why = f"its code {listing(gaps, 4)}, and now gives other IR than when {catalog} was built"
    return StaleKernelError(f"{what} is stale: {why}. Build again, in this program's environment.")


def no_variant(
    what: str,
    shards: Sequence[Shard],
    wanted: Specialization,
    line: Line,
    *,
    exact: bool,
    set_by: Mapping[str, str] = {},
) -> MissError:
    """Name the built variant that differs least, how it differs, and the manifest entry that would cover the miss.

    `set_by` has the variable behind each compiler option that one has changed.
    """
    names = " or ".join(f"`{catalog.root.name}`" for catalog in SESSION.catalogs)
    lines = [f"{what} has no variant for this launch in {names}." if shards else f"{what} is not in {names}."]
    if nearest := nearest_variant(shards, wanted, exact=exact):
        lines += nearest
        if exact and not all(
            _differences(s.kernel, v.specialization, wanted, False) for s in shards for v in s.variants
        ):
            lines.append("  note     a variant could serve it, but not under `--exact`")
        lines += [f"  note     the setting `{variable}` sets `{option}`" for option, variable in set_by.items()]
        always_set = set.intersection(*(set(v.specialization.knobs) for s in shards for v in s.variants))
        lines += [
            f"  note     every variant was built with `{name}` set. If the manifest's top-level `env` sets it, "
            "a new entry inherits it too: set it for this program instead"
            for name in sorted(always_set - wanted.knobs.keys())
        ]
    remedy = "To cover it, trace its host function with a `call` entry." if line.unservable else _covering_entry(line)
    return MissError("\n".join([*lines, remedy]))


def nearest_variant(shards: Sequence[Shard], wanted: Specialization, *, exact: bool) -> list[str]:
    """Return the lines of an error that name the variant that differs least, and how it differs."""
    scored = [(_differences(s.kernel, v.specialization, wanted, exact), v) for s in shards for v in s.variants]
    if not scored:
        return []
    differences, nearest = min(scored, key=lambda pair: len(pair[0]))
    head = f"  nearest  {nearest.origins[0].entry}  {show_config(nearest.origins[0].config)}".rstrip()
    return [head, *(f"  differs  {difference}" for difference in differences)]


def _differences(kernel: Kernel, built: Specialization, wanted: Specialization, exact: bool) -> list[str]:
    rank, names = match(built.arguments, wanted.arguments, exact=exact), [p.name for p in kernel.parameters]
    reasons = rank.reasons(names, built.arguments, wanted.arguments) if isinstance(rank, Mismatch) else []
    old, new = kernel.options | built.options, kernel.options | wanted.options
    reasons += [
        f"the setting `{name}` is {wanted.knobs.get(name, 'the default')}, "
        f"and was built as {built.knobs.get(name, 'the default')}"
        for name in differing_settings(built.knobs, wanted.knobs)
    ]
    return reasons + [
        f"`{name}` is {show_value(new.get(name))}, and was built as {show_value(old.get(name))}"
        for name in sorted(built.options.keys() | wanted.options.keys())
        if value_key(old.get(name)) != value_key(new.get(name))
    ]


def _covering_entry(line: Line) -> str:
    def flow(settings: Config | None) -> str:
        return "{" + ", ".join(f"{name}: {json.dumps(value)}" for name, value in (settings or {}).items()) + "}"

    # A file or a function is known only by its digest, so the manifest needs the program's own way to set it.
    variables = {name: value for name, value in line.settings.items() if not is_digest(value)}
    return (
        "To cover it, add this to the manifest's kernels:\n"
        f"  - name: {line.kernel.rpartition(':')[2].strip('_')}-{hex_of(fingerprint(line))[:6]}\n"
        f"    kernel: {line.kernel}\n"
        f"    targets: [{line.target}]\n"
        f"    signature: {flow(line.signature)}\n"
        f"    configs: [{flow(line.config)}]"
    ) + (f"\n    env: {flow(variables)}" if variables else "")
