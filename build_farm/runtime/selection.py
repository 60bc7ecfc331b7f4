"""Choosing among an entry's variants: first by the config that the caller names, then by the arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from build_farm.model.abi import HostLaunch, Launch, RawLaunch, TypedLaunch
from build_farm.model.arguments import Argument, leaves, parse_type, show_argument
from build_farm.model.errors import AmbiguousVariantError, LaunchError, NoVariantError, did_you_mean, listing
from build_farm.model.matching import Mismatch, Observed, differing_settings, match
from build_farm.model.release import Dropped, Shard, Variant
from build_farm.model.values import Config, Value, element_of, from_float, show_config, show_value, value_key
from build_farm.model.variants import Kernel, Origin, Specialization


class Candidate(Struct, frozen=True):
    kernel: Kernel
    # What the manifest asked for. `variant` is that, its fallback, or None if it failed to build.
    asked: Specialization
    origin: Origin
    variant: Variant | None
    dropped: Dropped | None = None

    @property
    def settings(self) -> Config:
        return self.asked.settings(self.kernel)

    @property
    def runtime_arguments(self) -> dict[str, Argument]:
        """Those that a launch passes: the run-time parameters, and then the dynamic constexprs."""
        arguments = (self.variant.specialization if self.variant else self.asked).arguments
        pairs = sorted(zip(self.kernel.parameters, arguments, strict=True), key=lambda pair: pair[0].constexpr)
        return {p.name: argument for p, argument in pairs if not p.constexpr or isinstance(argument, str)}

    @property
    def dynamic(self) -> dict[str, range]:
        return self.asked.dynamic(self.kernel)


def launch_kind(shard: Shard) -> type[Launch]:
    """Return how a shard's variants are launched. If none was built, infer it from one that failed."""
    if shard.variants:
        return type(shard.variants[0].built.launch)
    if any(item.origin.kind in ("objects", "source") for item in shard.dropped):
        return RawLaunch
    return HostLaunch if any(item.specialization.program for item in shard.dropped) else TypedLaunch


def candidates_in(shard: Shard, entry: str) -> list[Candidate]:
    """Return an entry's variants in one shard, both built and dropped."""
    candidates = [
        Candidate(shard.kernel, variant.specialization, origin, variant)
        for variant in shard.variants
        for origin in variant.origins
        if origin.entry == entry
    ]
    dropped = [item for item in shard.dropped if item.origin.entry == entry and item.rule != "generalize"]
    built = {c.asked.key: c.variant for c in candidates} if dropped else {}
    return candidates + [
        Candidate(shard.kernel, d.specialization, d.origin, built.get(d.substitute.key) if d.substitute else None, d)
        for d in dropped
    ]


def equals_stored(given: Any, stored: Value) -> bool:
    """Compare a caller's Python object with a stored constant, without importing a compiler."""
    given = given.value if type(given).__name__ == "constexpr" else given
    match stored:
        case list(items) | {"list": list(items)}:
            return (
                isinstance(given, list | tuple) and len(given) == len(items) and all(map(equals_stored, given, items))
            )
        case {"dtype": element} | {"torch": element}:
            return element_of(given) == element_of(element)
        case {"fields": dict(fields)} if not isinstance(given, str):
            return all(hasattr(given, name) and equals_stored(getattr(given, name), v) for name, v in fields.items())
        case {"member": member}:
            return bool(getattr(given, "name", given) == member)
        case {"ref": str(place)}:
            return getattr(given, "__name__", given) in (place, place.rpartition(":")[2])
    plain = from_float(given) if type(given) is float else given
    return type(plain) is type(stored) and bool(plain == stored)


def by_config(candidates: Sequence[Candidate], config: Mapping[str, Any], what: str) -> list[Candidate]:
    """Return the variants of the one config that `config` selects. They differ only in their arguments."""
    kernel = candidates[0].kernel
    known = {*candidates[0].settings, *kernel.foreign_options, *(n for c in candidates for n in c.origin.config)}
    knobs = {name for candidate in candidates for name in candidate.asked.knobs} - known
    known |= knobs | {p.name for p in kernel.parameters if p.constexpr}
    for name in config.keys() - known:
        remedy = did_you_mean(name, known, "name constexprs and compiler options only.")
        raise NoVariantError(f"{what} has no constexpr or option `{name}`; {remedy}\n{_configs(candidates)}")
    if unnamed := [name for name in candidates[0].origin.heuristics if name not in config]:
        raise AmbiguousVariantError(
            f"{what}: name {listing(unnamed)}. @heuristics would set that, and the loader runs no host code.\n"
            f"{_configs(candidates)}"
        )

    def matches(candidate: Candidate) -> bool:
        sources, dynamic = (candidate.settings, candidate.origin.config), candidate.dynamic
        return all(
            _as_setting(given) == candidate.asked.knobs.get(name)
            if name in knobs
            else type(given) is int and given in dynamic[name]
            if name in dynamic
            else any(name in source and equals_stored(given, source[name]) for source in sources)
            for name, given in config.items()
            if name not in kernel.foreign_options or name in sources[0]
        )

    chosen = list(filter(matches, candidates))
    # A fallback is selected directly only if no other config matches.
    chosen = [candidate for candidate in chosen if not candidate.origin.fallback] or chosen
    # A dynamic constexpr need not be named. Exact variants are only for the values that it cannot take.
    chosen = [candidate for candidate in chosen if candidate.dynamic] or chosen
    if not chosen:
        asked = " ".join(f"{name}={given!r}" for name, given in config.items())
        raise NoVariantError(f"{what} has no variant with {asked}.\n{_configs(candidates)}")
    settings = [candidate.settings for candidate in chosen]
    if len({value_key(item) for item in settings}) > 1:
        values = {name: list(dict.fromkeys(show_value(item[name]) for item in settings)) for name in settings[0]}
        # A `source` entry's options follow from its config.
        derived = kernel.options if chosen[0].origin.kind == "source" else ()
        varying = [f"{n} ({listing(shown)})" for n, shown in values.items() if len(shown) > 1 and n not in derived]
        raise AmbiguousVariantError(f"{what} is ambiguous: also name {' and '.join(varying)}.\n{_configs(chosen)}")
    # Where the arguments differ too, a call may yet tell them apart.
    by_signature: dict[str, list[Candidate]] = {}
    for candidate in chosen if knobs else ():
        by_signature.setdefault(value_key(candidate.asked.arguments), []).append(candidate)
    for alike in by_signature.values():
        _require_same_settings(alike, what)
    if any(candidate.origin.pre_hook for candidate in chosen):
        raise LaunchError(
            f"{what}: this @autotune config has a pre_hook, which is host code that the loader cannot run. "
            "Launch the kernel through its own module."
        )
    return chosen


def by_arguments(candidates: Sequence[Candidate], call: Sequence[Observed], what: str) -> int:
    """Return the index of the most specialized variant whose assumptions all hold for the call."""
    ranks, reasons = {}, []
    for at, candidate in enumerate(candidates):
        arguments = candidate.runtime_arguments
        rank = match(built := list(arguments.values()), call)
        if isinstance(rank, Mismatch):
            reasons.append(rank.reasons(list(arguments), built, call))
        else:
            ranks[at] = (candidate.variant is None, rank)
    if not ranks:
        nearest = min(reasons, key=len)
        raise NoVariantError(
            f"{what} has no variant for these arguments. For the nearest, {'; '.join(nearest)}.\n"
            f"{_signatures(candidates)}"
        )
    if len({_pointees(candidates[at]) for at in ranks}) > 1:
        raise AmbiguousVariantError(
            f"{what}: a raw pointer has no element type, and several variants match it. Pass an object with "
            f"data_ptr() and dtype.\n{_signatures([candidates[at] for at in ranks])}"
        )
    _require_same_settings([candidates[at] for at in ranks], what)
    return min(ranks, key=ranks.__getitem__)


def _as_setting(given: Any) -> str | None:
    """Spell a caller's value as a variable does. None is the default."""
    return None if given is None else str(int(given) if isinstance(given, bool) else given)


def _require_same_settings(candidates: Sequence[Candidate], what: str) -> None:
    built = [candidate.asked.knobs for candidate in candidates]
    if names := sorted({name for knobs in built for name in differing_settings(built[0], knobs)}):
        varying = [f"{name} ({listing(sorted(repr(knobs.get(name)) for knobs in built))})" for name in names]
        raise AmbiguousVariantError(
            f"{what} is ambiguous: it was built under several compiler settings. In release.kernel(), also name "
            f"{' and '.join(varying)}; None is the default."
        )


def _pointees(candidate: Candidate) -> tuple[object, ...]:
    items = leaves(candidate.asked.arguments)
    return tuple((path, parse_type(leaf).element) for path, leaf in items if isinstance(leaf, str) and leaf[0] == "*")


def _signatures(candidates: Sequence[Candidate]) -> str:
    return _indented(
        [", ".join(f"{n}: {show_argument(a)}" for n, a in c.runtime_arguments.items()) for c in candidates]
    )


def _configs(candidates: Sequence[Candidate]) -> str:
    return _indented([show_config(item.origin.config | item.asked.knobs) or "(no config)" for item in candidates])


def _indented(lines: Sequence[str]) -> str:
    return "The release holds:\n  " + listing(lines, separator="\n  ")
