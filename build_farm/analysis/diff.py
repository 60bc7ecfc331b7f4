"""What differs between two releases, and which of it is for the worse."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from build_farm.analysis.coverage import Shapes, Space, without
from build_farm.analysis.occupancy import occupancy
from build_farm.analysis.pairing import Member, Pair, Pairing, by_entry, members_of
from build_farm.analysis.rebuild_causes import cause_of_presence, cause_of_reshaping, causes_of_change
from build_farm.analysis.redefinitions import Redefinition, no_longer_accepted, ops_of, redefinitions
from build_farm.model.errors import listing
from build_farm.model.results import Cause, Contents
from build_farm.model.values import Config

Regression = Literal["spills", "dropped", "occupancy"]
_WORST_FIRST = ("spills", "dropped", "occupancy")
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
    """What an entry served on a target, and no longer does: shapes, or else the argument types of one that has none."""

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
    # What fails the checks that the caller asked for.
    violations: tuple[str, ...] = ()


def compare(old: Contents, new: Contents) -> Diff:
    absent = {name for side in (old, new) for name in _not_held(side)}
    before, after = ([m for m in members_of(side) if m.target.name not in absent] for side in (old, new))
    old_entries, new_entries = entries_of(old), entries_of(new)
    old_ops, new_ops = ops_of(old), ops_of(new)
    changes, lost, unchanged = [], [], 0
    for (entry, target), (olds, news) in by_entry(before, after).items():
        pairing = Pairing(olds, news)
        own: list[Change] = []
        for pair in pairing.pairs():
            if pair.old and pair.new:
                own += _change(pair, pair.old, pair.new)
            elif pair.new:
                cause = cause_of_presence(pair.new, olds, old_entries, "added")
                own.append(Change(None, pair.new, (cause,), pair.gained, _regressions(None, pair.new)))
            elif pair.old:
                cause = cause_of_presence(pair.old, news, new_entries, "removed")
                own.append(Change(pair.old, None, (cause,), pair.lost, ()))
        changes += own
        unchanged += len(set(news).difference(change.new for change in own))
        if op := old_ops.get((entry, target)):
            loss = Loss(entry, target, no_longer_accepted(op, new_ops.get((entry, target))))
        else:
            loss = Loss(entry, target, _lost_shapes(pairing.space, olds, news), _lost_signatures(olds, news))
        lost += [loss] if loss.shapes or loss.signatures else []
    differing = {shard.target for shard in set(old.root.shards) ^ set(new.root.shards)}
    ordered, redefined = tuple(sorted(changes, key=_importance)), tuple(sorted(redefinitions(old, new)))
    return Diff(old, new, ordered, tuple(lost), unchanged, redefined, tuple(sorted(absent & differing)))


def entries_of(contents: Contents) -> set[str]:
    dropped = {item.origin.entry for shard in contents.shards for item in shard.dropped}
    return dropped.union(*(shard.entries for shard in contents.root.shards))


def violations(diff: Diff, *, spills: bool, coverage: bool, only: Sequence[str]) -> Iterator[str]:
    """A line for each of these checks that fails. `only` has the entries that may change, as names or globs."""
    spilling = [_where(change.member) for change in diff.changes if "spills" in change.regressions]
    if spills and spilling:
        yield f"new spills in {listing(spilling, 5)}"
    if coverage and diff.lost:
        yield f"lost coverage in {listing((f'{loss.entry} on {loss.target}' for loss in diff.lost), 5)}"
    touched = {change.member.origin.entry for change in diff.changes} | {item.name for item in diff.redefined}
    outside = sorted(entry for entry in touched if not any(fnmatchcase(entry, pattern) for pattern in only))
    if only and outside:
        yield f"changes outside {listing(only, 5)}: {listing(outside, 5)}"
    if (spills or coverage or only) and diff.not_compared:
        yield f"{listing(diff.not_compared)} could not be checked: fetch that target first"


def _where(member: Member) -> str:
    return f"{member.origin.entry} on {member.target.name}"


def _not_held(contents: Contents) -> set[str]:
    return {shard.target for shard in contents.root.shards} - {shard.target for shard in contents.shards}


def _change(pair: Pair, old: Member, new: Member) -> Iterator[Change]:
    # Another `env` or toolchain that yields the same bytes changes nothing. Another source is another identity.
    recompiled = not pair.same or old.built != new.built or old.kernel.source != new.kernel.source
    causes = list(causes_of_change(pair)) if recompiled else []
    if recompiled and not causes:
        refit = Cause("config", "a limit, or a rule that drops it")
        native = Cause("toolchain", "its native files, or the names of symbols, as no other input differs")
        causes.append(refit if old.dropped or new.dropped else native)
    if pair.same and (pair.gained or pair.lost):
        causes.append(cause_of_reshaping(pair))
    if causes:
        shapes = new.origin.shapes if pair.same and recompiled else pair.gained + pair.lost
        yield Change(old, new, tuple(causes), shapes, _regressions(old, new))


def _regressions(old: Member | None, new: Member) -> tuple[Regression, ...]:
    if new.built is None:
        return () if old and old.dropped else ("dropped",)
    before, after = old.built.resources if old and old.built else None, new.built.resources
    found: list[Regression] = ["spills"] if after.spills > (before.spills if before else 0) else []
    if before and (occupancy(after, new.target) or 0) < (occupancy(before, new.target) or 0):
        found.append("occupancy")
    return tuple(found)


def _importance(change: Change) -> tuple[int, int, bool, int]:
    worst = min(map(_WORST_FIRST.index, change.regressions), default=len(_WORST_FIRST))
    old, new = (member.built if member else None for member in (change.old, change.new))
    return worst, -new.resources.spills if new and worst == 0 else 0, old == new, _KINDS.index(change.kind)


def _fails(member: Member) -> bool:
    """Under the other rules that drop a variant, another one serves its launches."""
    return member.dropped is not None and member.dropped.rule == "known_failures"


def _lost_shapes(space: Space, olds: Sequence[Member], news: Sequence[Member]) -> tuple[Config, ...]:
    def served(members: Sequence[Member]) -> Shapes:
        every = space.set_of(shape for member in members for shape in member.origin.shapes)
        return without(every, space.set_of(s for member in filter(_fails, members) for s in member.origin.shapes))

    return space.shown(space.uncovered(served(olds), served(news), tables=any(m.origin.rows for m in news)))


def _lost_signatures(olds: Sequence[Member], news: Sequence[Member]) -> tuple[tuple[str, dict[str, str]], ...]:
    def distinct(members: Iterator[Member]) -> list[Member]:
        return list({(m.kernel.name, *m.signature.items()): m for m in members if not _fails(m)}.values())

    # A trace's types follow from its shapes. Those of a table's entry are written in the manifest.
    wanted = distinct(m for m in olds if not m.origin.shapes or (m.origin.rows and news))
    offered: dict[str, list[Member]] = {}
    for new in distinct(iter(news)) if wanted else ():
        offered.setdefault(new.kernel.name, []).append(new)
    lost = (old for old in wanted if not any(_admits(new, old) for new in offered.get(old.kernel.name, ())))
    return tuple((old.kernel.name, old.signature) for old in lost)


def _admits(new: Member, old: Member) -> bool:
    """Whether `new` assumes no more of any argument than `old` did."""

    def fits(wide: str, narrow: str) -> bool:
        (base, *hints), (other, *given) = wide.split(":"), narrow.split(":")
        return (base == other or (base, other) == ("i32", "1")) and set(hints) - {"large"} <= set(given)

    return all(fits(new.signature[name], old.signature[name]) for name in new.signature.keys() & old.signature.keys())
