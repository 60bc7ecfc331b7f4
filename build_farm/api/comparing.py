"""Comparing two releases."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from build_farm.api.inspecting import show
from build_farm.model.diff import Diff, compare, entries_of, violations
from build_farm.model.errors import UsageError, did_you_mean
from build_farm.store.store import Location


def diff(
    old: str,
    new: str,
    *,
    store: Location = None,
    old_store: Location = None,
    new_store: Location = None,
    fail_on_spills: bool = False,
    fail_on_lost_coverage: bool = False,
    fail_outside: Sequence[str] = (),
) -> Diff:
    """What differs between two releases. A check that fails is a line of `violations`, not an exception."""
    before, after = show(old, store=old_store or store), show(new, store=new_store or store)
    only = [fail_outside] if isinstance(fail_outside, str) else fail_outside
    entries = entries_of(before) | entries_of(after)
    for pattern in only:
        if not any(fnmatchcase(entry, pattern) for entry in entries):
            remedy = did_you_mean(pattern, entries)
            raise UsageError(f"--fail-outside {pattern}: neither release has such an entry; {remedy}")
    found = compare(before, after)
    failed = violations(found, spills=fail_on_spills, coverage=fail_on_lost_coverage, only=only)
    return replace(found, violations=tuple(failed))
