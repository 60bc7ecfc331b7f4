"""Choosing among an entry's variants: first by the config that the caller names, then by the arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from build_farm.model.arguments import Argument, leaves, parse_type, show_argument
from build_farm.model.errors import AmbiguousVariantError, LaunchError, NoVariantError, did_you_mean, listing
from build_farm.model.release import Dropped, Shard, Variant
from build_farm.model.values import Config, Value, element_of, from_float, show_config, show_value, value_key
from build_farm.model.variants import Kernel, Origin, Specialization
from build_farm.runtime.facts import Fact, fit, fit_all


class Candidate(Struct, frozen=True):
    kernel: Kernel
    # What the manifest asked for, and what serves it: the same, its fallback, or nothing.
    asked: Specialization
    origin: Origin
    variant: Variant | None
    dropped: Dropped | None = None

    @property
    def settings(self) -> Config:
        return self.asked.settings(self.kernel)

    @property
    def runtime_arguments(self) -> dict[str, Argument]:
        pairs = zip(
            self.kernel.parameters, (self.variant.specialization if self.variant else self.asked).arguments, strict=True
        )
        return {parameter.name: argument for parameter, argument in pairs if not parameter.constexpr}


def candidates_in(shard: Shard, entry: str) -> list[Candidate]:
    """Those that the loader can launch. A FlyDSL variant is launched by host code that only FlyDSL can run."""
    if shard.kernel.toolchain == "flydsl":
        return []
    found = [
        Candidate(shard.kernel, variant.specialization, origin, variant)
        for variant in shard.variants
        for origin in variant.origins
        if origin.entry == entry
    ]
    dropped = [item for item in shard.dropped if item.origin.entry == entry]
    built = {c.asked.key: c.variant for c in found} if dropped else {}
    return found + [
        Candidate(shard.kernel, d.specialization, d.origin, built.get(d.substitute.key) if d.substitute else None, d)
        for d in dropped
    ]


def names_value(given: Any, stored: Value) -> bool:
    """Whether a caller's Python object stands for a stored value. No Triton is at hand to ask."""
    given = given.value if type(given).__name__ == "constexpr" else given
    match stored:
        case list(items) | {"list": list(items)}:
            return isinstance(given, list | tuple) and len(given) == len(items) and all(map(names_value, given, items))
        case {"dtype": element} | {"torch": element}:
            return element_of(given) == element_of(element)
        case {"fields": dict(fields)} if not isinstance(given, str):
            return all(hasattr(given, name) and names_value(getattr(given, name), v) for name, v in fields.items())
        case {"member": member}:
            return bool(getattr(given, "name", given) == member)
        case {"ref": str(place)}:
            return getattr(given, "__name__", given) in (place, place.rpartition(":")[2])
    plain = from_float(given) if type(given) is float else given
    return type(plain) is type(stored) and bool(plain == stored)


def by_config(candidates: Sequence[Candidate], config: Mapping[str, Any], what: str) -> list[Candidate]:
    """The variants of the one config that `config` singles out. They differ only in their arguments."""
    kernel = candidates[0].kernel
    known = {*candidates[0].settings, *kernel.foreign_options, *(n for c in candidates for n in c.origin.config)}
    for name in config.keys() - known:
        remedy = did_you_mean(name, known, "name constexprs and compiler options only.")
        raise NoVariantError(f"{what} has no constexpr or option `{name}`; {remedy}\n{_holds(candidates)}")
    if unnamed := [name for name in candidates[0].origin.heuristics if name not in config]:
        raise AmbiguousVariantError(
            f"{what}: name {listing(unnamed)}. @heuristics would set that, and the loader runs no host code.\n"
            f"{_holds(candidates)}"
        )

    def matches(candidate: Candidate) -> bool:
        sources = (candidate.settings, candidate.origin.config)
        return all(
            any(name in source and names_value(given, source[name]) for source in sources)
            for name, given in config.items()
            if name not in kernel.foreign_options or name in sources[0]
        )

    chosen = list(filter(matches, candidates))
    # A fallback counts as a config of its own only where the caller's words fit no other.
    chosen = [candidate for candidate in chosen if not candidate.origin.fallback] or chosen
    if not chosen:
        asked = " ".join(f"{name}={given!r}" for name, given in config.items())
        raise NoVariantError(f"{what} has no variant with {asked}.\n{_holds(candidates)}")
    settings = [candidate.settings for candidate in chosen]
    if len({value_key(item) for item in settings}) > 1:
        values = {name: list(dict.fromkeys(show_value(item[name]) for item in settings)) for name in settings[0]}
        varying = [f"{name} ({listing(shown)})" for name, shown in values.items() if len(shown) > 1]
        raise AmbiguousVariantError(f"{what} is ambiguous: also name {' and '.join(varying)}.\n{_holds(chosen)}")
    if any(candidate.origin.pre_hook for candidate in chosen):
        raise LaunchError(
            f"{what}: this @autotune config has a pre_hook, which is host code that the loader cannot run. "
            "Launch the kernel through its own module."
        )
    return chosen


def by_arguments(candidates: Sequence[Candidate], facts: Sequence[Fact], what: str) -> Candidate:
    """The most specialized variant whose every assumption the arguments meet."""
    scored = [(fit_all(list(candidate.runtime_arguments.values()), facts), candidate) for candidate in candidates]
    fitting = [(score, candidate) for score, candidate in scored if score is not None]
    if not fitting:
        raise _no_fit(candidates, facts, what)
    if len({_pointees(candidate) for _, candidate in fitting}) > 1:
        raise AmbiguousVariantError(
            f"{what}: a raw pointer does not say what it points to, and several variants would take it. Pass "
            f"an object with data_ptr() and dtype.\n{_signatures([candidate for _, candidate in fitting])}"
        )
    return max(fitting, key=lambda pair: (pair[1].variant is not None, pair[0]))[1]


def _pointees(candidate: Candidate) -> tuple[object, ...]:
    found = leaves(candidate.asked.arguments)
    return tuple((path, parse_type(leaf).element) for path, leaf in found if isinstance(leaf, str) and leaf[0] == "*")


def _no_fit(candidates: Sequence[Candidate], facts: Sequence[Fact], what: str) -> NoVariantError:
    def misfits(candidate: Candidate) -> list[str]:
        return [
            f"`{name}` is {fact}, and must be {show_argument(argument)}"
            for (name, argument), fact in zip(candidate.runtime_arguments.items(), facts, strict=True)
            if fit(argument, fact) is None
        ]

    fewest = min(map(misfits, candidates), key=len)
    nearest = "; ".join(fewest)
    return NoVariantError(
        f"{what} has no variant for these arguments. For the nearest, {nearest}.\n{_signatures(candidates)}"
    )


def _signatures(candidates: Sequence[Candidate]) -> str:
    return _indented(
        [", ".join(f"{n}: {show_argument(a)}" for n, a in c.runtime_arguments.items()) for c in candidates]
    )


def _holds(candidates: Sequence[Candidate]) -> str:
    return _indented([show_config(candidate.origin.config) or "(no config)" for candidate in candidates])


def _indented(lines: Sequence[str]) -> str:
    return "The release holds:\n  " + listing(lines, separator="\n  ")
