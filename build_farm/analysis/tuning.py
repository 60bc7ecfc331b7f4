"""Which launches of an autotuned kernel would time its configs, because no winner is pinned for them."""

from collections.abc import Iterable, Sequence

from build_farm.model.arguments import Constant, parse_type
from build_farm.model.results import Timed
from build_farm.model.values import Config, agrees, value_key
from build_farm.model.variants import Kernel, Specialization, Tuner, Winner


def timed(
    kernel: Kernel, target: str, tuner: Tuner | None, variants: Iterable[Specialization], winners: Sequence[Winner]
) -> Timed | None:
    """Return which launches would be timed, or None. Variants are grouped by the known part of the autotuner's key."""
    if tuner is None:
        return None
    groups: dict[str, tuple[Config, dict[str, Config]]] = {}
    for variant in variants:
        facts, settings = _key_values(kernel, tuner, variant), variant.settings(kernel)
        config = value_key([settings.get(name) for name in tuner.tuned])
        groups.setdefault(value_key(facts), (facts, {}))[1][config] = settings
    sizes, unpinned, unless = [], 0, set[str]()
    for facts, configs in groups.values():
        conditions = [
            winner.when.keys() - facts.keys()
            for winner in winners
            if agrees({name: value for name, value in winner.when.items() if name in facts}, facts)
            and any(agrees(winner.config, settings) for settings in configs.values())
        ]
        if len(configs) > 1 and all(conditions):
            sizes.append(len(configs))
            unpinned += not conditions
            unless.update(*conditions)
    return Timed(str(kernel), target, max(sizes), bool(unpinned), tuple(sorted(unless))) if sizes else None


def _key_values(kernel: Kernel, tuner: Tuner, variant: Specialization) -> Config:
    facts = {}
    for parameter, argument in zip(kernel.parameters, variant.arguments, strict=True):
        if isinstance(argument, str) and (type_ := parse_type(argument)).kind == "pointer":
            facts[parameter.name] = type_.element
        elif isinstance(argument, Constant):
            is_fixed = parameter.name in tuner.keys if parameter.constexpr else argument.value is None
            facts |= {parameter.name: argument.value} if is_fixed else {}
    return facts
