"""The rules under which a failed variant is dropped, and the build goes on to a release."""

from build_farm.model.variants import DropRule, Failed
from build_farm.toolchains.base import Bound


def is_final(failure: Failed) -> bool:
    """A timeout or a lack of memory says something about the machine, so it is never dropped or cached."""
    return failure.kind not in ("timeout", "memory")


def rule_for(bound: Bound, failure: Failed, *, known: bool, surviving_groups: set[int]) -> DropRule | None:
    """For a variant that no fallback has replaced."""
    if not is_final(failure):
        return None
    if known:
        return "known_failures"
    if bound.optional and failure.skippable and surviving_groups.issuperset(bound.groups):
        return "autotune"
    return None
