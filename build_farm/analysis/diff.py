"""Compares two releases: changed variants, regressions and lost coverage."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal, get_args

from msgspec import Struct

from build_farm.analysis.occupancy import occupancy
from build_farm.analysis.pairing import Member, Pair, Pairing, by_entry, members_of, missing_targets
from build_farm.analysis.rebuild_causes import (
    other_ir,
    source_changed,
    why_added_or_removed,
    why_changed,
    why_shapes_changed,
)
from build_farm.analysis.redefinitions import Redefinition, no_longer_accepted, ops_of, redefinitions
from build_farm.model.errors import UsageError, did_you_mean, listing
from build_farm.model.matching import Mismatch, match
from build_farm.model.release import Contents
from build_farm.model.results import Cause
from build_farm.model.shapes import ShapeSet, main_variable
from build_farm.model.values import Config

Regression = Literal["spills", "dropped", "occupancy"]
_WORST_FIRST = get_args(Regression)
_KINDS = ("changed", "removed", "added")


class Change(Struct, frozen=True):
    old: Member | None
    new: Member | None
    causes: tuple[Cause, ...]
    shapes: tuple[Config, ...]
    regressions: tuple[Regression, ...]

    @property
    def kind(self) -> str:
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    @property
    def member(self) -> Member:
        member = self.new or self.old
        assert member is not None
        return member


class Loss(Struct, frozen=True):
    """The shapes or signatures that an entry served on a target and no longer serves."""

    entry: str
    target: str
    shapes: tuple[Config, ...] = ()
    # Each with its kernel's name.
    signatures: tuple[tuple[str, dict[str, str]], ...] = ()


class Diff(Struct, frozen=True):
    old: Contents
    new: Contents
    # Regressions first.
    changes: tuple[Change, ...]
    lost: tuple[Loss, ...]
    unchanged: int
    redefined: tuple[Redefinition, ...]
    # Targets that differ, but that one of the stores does not hold.
    not_compared: tuple[str, ...]
    # A message for each requested check that failed.
    violations: tuple[str, ...] = ()


def compare(old: Contents, new: Contents) -> Diff:
    absent = missing_targets(old) | missing_targets(new)
    before, after = ([m for m in members_of(side) if m.target.name not in absent] for side in (old, new))
    old_entries, new_entries, old_ops, new_ops = _entries(old), _entries(new), ops_of(old), ops_of(new)
    changes: list[Change] = []
    losses = []
    for (entry, target), (olds, news) in by_entry(before, after):
        for pair in Pairing(olds, news).pairs():
            if pair.old and pair.new:
                changes += _change(pair, pair.old, pair.new)
            elif pair.new:
                cause = why_added_or_removed(pair.new, olds, old_entries, "added")
                changes.append(Change(None, pair.new, (cause,), pair.gained, _regressions(None, pair.new)))
            elif pair.old:
                cause = why_added_or_removed(pair.old, news, new_entries, "removed")
                changes.append(Change(pair.old, None, (cause,), pair.lost, ()))
        if op := old_ops.get((entry, target)):
            losses.append(Loss(entry, target, no_longer_accepted(op, new_ops.get((entry, target)))))
        else:
            losses.append(Loss(entry, target, _lost_shapes(olds, news), _lost_signatures(olds, news)))
    lost = tuple(loss for loss in losses if loss.shapes or loss.signatures)
    unchanged = len(set(after).difference(change.new for change in changes))
    differing = {shard.target for shard in set(old.root.shards) ^ set(new.root.shards)}
    ordered, redefined = tuple(sorted(changes, key=_importance)), tuple(sorted(redefinitions(old, new)))
    return Diff(old, new, ordered, lost, unchanged, redefined, tuple(sorted(absent & differing)))


def _entries(contents: Contents) -> set[str]:
    dropped = {item.origin.entry for shard in contents.shards for item in shard.dropped}
    return dropped.union(*(shard.entries for shard in contents.root.shards))


def violations(diff: Diff, *, spills: bool, coverage: bool, only: Sequence[str]) -> Iterator[str]:
    """Yield a message for each requested check that fails. `only` lists the entries that may change, as globs."""
    entries = _entries(diff.old) | _entries(diff.new)
    for pattern in only:
        if not any(fnmatchcase(entry, pattern) for entry in entries):
            remedy = did_you_mean(pattern, entries)
            raise UsageError(f"--fail-outside {pattern}: neither release has such an entry; {remedy}")
    spilling = [change.member for change in diff.changes if "spills" in change.regressions]
    if spills and spilling:
        yield f"new spills in {listing((f'{m.origin.entry} on {m.target.name}' for m in spilling), 5)}"
    if coverage and diff.lost:
        yield f"lost coverage in {listing((f'{loss.entry} on {loss.target}' for loss in diff.lost), 5)}"
    touched = {change.member.origin.entry for change in diff.changes} | {item.name for item in diff.redefined}
    outside = sorted(entry for entry in touched if not any(fnmatchcase(entry, pattern) for pattern in only))
    if only and outside:
        yield f"changes outside {listing(only, 5)}: {listing(outside, 5)}"
    if (spills or coverage or only) and diff.not_compared:
        yield f"{listing(diff.not_compared)} could not be checked: fetch that target first"


def _change(pair: Pair, old: Member, new: Member) -> Iterator[Change]:
    # A new `env` or toolchain that gives the same bytes is not a change. A new source or setting always is.
    other_settings = old.specialization.knobs != new.specialization.knobs and 1 not in (old.format, new.format)
    recompiled = not pair.same or old.code != new.code or source_changed(old, new) or other_settings
    causes = (list(why_changed(pair)) or [_remaining_cause(old, new)]) if recompiled else []
    if pair.same and (pair.gained or pair.lost):
        causes.append(why_shapes_changed(pair))
    if causes:
        shapes = new.origin.shapes if pair.same and recompiled else pair.gained + pair.lost
        yield Change(old, new, tuple(causes), shapes, _regressions(old, new))


def _remaining_cause(old: Member, new: Member) -> Cause:
    """Explain a change for which no stored input of the variant differs."""
    if old.built is None or new.built is None:
        return Cause("config", "a limit or a drop rule changed")
    if old.identity != new.identity and old.kernel.source != new.kernel.source:
        return Cause("toolchain", "two versions of build-farm built the releases, so their sources cannot be compared")
    if old.built.ir_digest and new.built.ir_digest not in ("", old.built.ir_digest):
        return other_ir(new)
    return Cause("toolchain", "no other input differs, so its native libraries or symbol names changed")


def _regressions(old: Member | None, new: Member) -> tuple[Regression, ...]:
    if new.built is None:
        return () if old and old.dropped else ("dropped",)
    before, after = old.built.resources if old and old.built else None, new.built.resources
    regressions: list[Regression] = ["spills"] if after.spills > (before.spills if before else 0) else []
    if before and (occupancy(after, new.target) or 0) < (occupancy(before, new.target) or 0):
        regressions.append("occupancy")
    return tuple(regressions)


def _importance(change: Change) -> tuple[int, int, bool, int]:
    worst = min(map(_WORST_FIRST.index, change.regressions), default=len(_WORST_FIRST))
    old, new = (member.code if member else None for member in (change.old, change.new))
    return worst, -new.resources.spills if new and worst == 0 else 0, old == new, _KINDS.index(change.kind)


def _fails(member: Member) -> bool:
    """Whether launches of this variant fail. Under the other drop rules, another variant serves them."""
    return member.dropped is not None and member.dropped.rule == "known_failures"


def _lost_shapes(olds: Sequence[Member], news: Sequence[Member]) -> tuple[Config, ...]:
    main = main_variable(shape for member in (*olds, *news) for shape in member.origin.covers)

    def shapes(members: Iterable[Member]) -> ShapeSet:
        return ShapeSet.of((shape for member in members for shape in member.origin.covers), main)

    before, after = (shapes(side) - shapes(filter(_fails, side)) for side in (olds, news))
    return before.uncovered(after, tables=any(member.origin.rows for member in news)).shown()


def _lost_signatures(olds: Sequence[Member], news: Sequence[Member]) -> tuple[tuple[str, dict[str, str]], ...]:
    def distinct(members: Iterable[Member]) -> list[Member]:
        return list({(m.kernel.name, *m.signature.items()): m for m in members if not _fails(m)}.values())

    # A traced variant's types follow from its shapes, which are compared instead. A table's entry declares its types.
    wanted = distinct(m for m in olds if not m.origin.covers or (m.origin.rows and news))
    offered: dict[str, list[Member]] = {}
    for new in distinct(news) if wanted else ():
        offered.setdefault(new.kernel.name, []).append(new)
    lost = (old for old in wanted if not any(_serves(new, old) for new in offered.get(old.kernel.name, ())))
    return tuple((old.kernel.name, old.signature) for old in lost)


def _serves(new: Member, old: Member) -> bool:
    """Whether `new` serves the calls that `old` was built for, judged by the run-time arguments that both have."""
    names = new.signature.keys() & old.signature.keys()
    return not isinstance(match([new.arguments[n] for n in names], [old.arguments[n] for n in names]), Mismatch)
