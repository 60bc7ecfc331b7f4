"""The rules under which a failed variant is dropped, and the build goes on to a release."""

from collections.abc import Sequence

from build_farm.model.manifest import Row
from build_farm.model.values import Config, value_key
from build_farm.model.variants import DropRule, Failed
from build_farm.toolchains.contract import Bound


def is_final(failure: Failed) -> bool:
    """A timeout or a lack of memory says something about the machine, so it is never dropped or cached."""
    return failure.kind not in ("timeout", "memory")


def matches(rules: Sequence[Row], settings: Config) -> bool:
    return any(
        all(n in settings and value_key(settings[n]) in map(value_key, s.value) for n, s in rule.settings.items())
        for rule in rules
    )


def rule_for(bound: Bound, failure: Failed, *, known: bool, surviving_groups: set[int]) -> DropRule | None:
    """For a variant that no fallback has replaced."""
    if not is_final(failure):
        return None
    if known:
        return "known_failures"
    if bound.optional and failure.skippable and surviving_groups.issuperset(bound.groups):
        return "autotune"
    return None
