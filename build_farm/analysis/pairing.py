"""Which old variant each new one takes the place of. Both `diff` and `plan` explain changes from these pairs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from build_farm.analysis.coverage import Rest, Shapes, Space, common, without
from build_farm.model.arguments import show_argument
from build_farm.model.release import Dropped
from build_farm.model.results import Contents
from build_farm.model.targets import Target
from build_farm.model.values import Config, show_value
from build_farm.model.variants import Built, Kernel, Origin, Specialization, Toolchain

# Beyond this many comparisons, variants are paired in their order.
_MOST_COMPARISONS = 250_000


class Member(Struct, frozen=True, eq=False, dict=True):
    """A variant as one entry asks for it, with all that went into it. A planned one is neither built nor dropped."""

    target: Target
    kernel: Kernel
    environment: str
    toolchains: tuple[Toolchain, ...]
    specialization: Specialization
    origin: Origin
    built: Built | None = None
    dropped: Dropped | None = None

    @cached_property
    def signature(self) -> dict[str, str]:
        return self.specialization.signature(self.kernel)

    @cached_property
    def settings(self) -> dict[str, str]:
        pairs = zip(self.kernel.parameters, self.specialization.arguments, strict=True)
        options = {name: show_value(value) for name, value in self.specialization.options.items()}
        return options | {parameter.name: show_argument(item) for parameter, item in pairs if parameter.constexpr}

    @cached_property
    def cells(self) -> frozenset[tuple[str, str]]:
        return frozenset((*self.signature.items(), *self.settings.items()))


class Pair(Struct, frozen=True):
    """Either side may be absent. With `same`, both are one variant, which may have gained or lost shapes."""

    old: Member | None
    new: Member | None
    same: bool = False
    # The shapes that pass from `old` to `new`. With `same`, those that come from, or go to, no other variant.
    gained: tuple[Config, ...] = ()
    lost: tuple[Config, ...] = ()


def members_of(contents: Contents) -> Iterator[Member]:
    targets = {target.name: target for target in contents.root.targets}
    for shard in contents.shards:
        toolchains = tuple(item for item in contents.root.toolchains if item.name == shard.kernel.toolchain)
        inputs = (targets[shard.target], shard.kernel, shard.environment, toolchains)
        for variant in shard.variants:
            yield from (Member(*inputs, variant.specialization, origin, variant.built) for origin in variant.origins)
        yield from (Member(*inputs, item.specialization, item.origin, dropped=item) for item in shard.dropped)


def by_entry(old: Sequence[Member], new: Sequence[Member]) -> dict[tuple[str, str], tuple[list[Member], list[Member]]]:
    """Both sides, for each entry and target."""
    groups: dict[tuple[str, str], tuple[list[Member], list[Member]]] = {}
    for side, members in enumerate((old, new)):
        for member in members:
            groups.setdefault((member.origin.entry, member.target.name), ([], []))[side].append(member)
    return dict(sorted(groups.items()))


class Pairing:
    """For one entry and target."""

    def __init__(self, old: Sequence[Member], new: Sequence[Member]) -> None:
        # A plan and a release list variants in different orders, and must come to the same pairs.
        self._old, self._new = (sorted(side, key=lambda member: sorted(member.cells)) for side in (old, new))
        self.space = Space([shape for member in (*old, *new) for shape in member.origin.shapes])
        self._shapes = {member: self.space.set_of(member.origin.shapes) for member in (*old, *new)}
        self._twins: dict[Member, Member] = {}
        # A host function may launch several closures of one kernel, which only their source or IR tells apart.
        self._match(lambda own: (own.kernel.source, own.specialization.program, own.kernel.name, own.cells))
        self._match(lambda member: (member.kernel.name, member.cells))

    def pairs(self) -> list[Pair]:
        own = {m: without(s, self._shapes[self._twins[m]]) if m in self._twins else s for m, s in self._shapes.items()}
        pairs = list(self._handovers(own))
        settled = {*self._twins, *(member for pair in pairs for member in (pair.old, pair.new))}
        removed, added = ([member for member in side if member not in settled] for side in (self._old, self._new))
        edits = dict(self._edits(removed, added, _unedited(removed, added)))
        edited = set(edits.values())
        edits |= self._edits([m for m in removed if m not in edited], [m for m in added if m not in edits], set())
        edited = set(edits.values())
        pairs += [Pair(edits.get(member), member, gained=member.origin.shapes) for member in added]
        pairs += [Pair(member, None, lost=member.origin.shapes) for member in removed if member not in edited]
        twins = ((self._twins[member], member) for member in self._new if member in self._twins)
        shown = self.space.shown
        return pairs + [Pair(old, new, True, shown(own[new]), shown(own[old])) for old, new in twins]

    def _match(self, key: Callable[[Member], Hashable]) -> None:
        waiting: dict[Hashable, list[Member]] = {}
        for member in self._old:
            if member not in self._twins:
                waiting.setdefault(key(member), []).append(member)
        for member in self._new:
            if member not in self._twins and (found := waiting.get(key(member))):
                twin = found.pop(0)
                self._twins |= {member: twin, twin: member}

    def _handovers(self, own: dict[Member, Shapes]) -> Iterator[Pair]:
        """Shapes that another config now serves. They are taken out of `own`, the shapes that a twin lacks."""

        def places(member: Member) -> Iterator[tuple[str, tuple[str, ...], Rest]]:
            return ((member.kernel.name, tuple(member.signature.values()), rest) for rest in own[member])

        lost = {member: own[member] for member in self._old}
        losers: dict[Hashable, list[tuple[Member, int]]] = {}
        for member in self._old:
            for place in places(member):
                losers.setdefault(place, []).append((member, own[member][place[2]]))
        for new in self._new:
            near = {old: None for at in places(new) for old, mask in losers.get(at, ()) if mask & own[new][at[2]]}
            for old in sorted(near, key=lambda old: len(old.cells ^ new.cells)):
                if passed := common(own[new], lost[old]):
                    own[new], own[old] = without(own[new], passed), without(own[old], passed)
                    yield Pair(old, new, gained=self.space.shown(passed))

    def _edits(self, removed: list[Member], added: list[Member], fixed: set[str]) -> Iterator[tuple[Member, Member]]:
        """Each added variant with the nearest removed one, among those that agree on the `fixed` names."""
        buckets: dict[Hashable, tuple[list[Member], list[Member]]] = {}
        for side, members in enumerate((removed, added)):
            for member in members:
                cells = frozenset(cell for cell in member.cells if cell[0] in fixed)
                buckets.setdefault((member.kernel.name, member.origin.fallback, cells), ([], []))[side].append(member)
        for olds, news in buckets.values():
            if len(olds) * len(news) > _MOST_COMPARISONS:
                candidates = list(zip(olds, news, strict=False))
            else:
                candidates = [(old, new) for old in olds for new in news]
                candidates.sort(key=lambda pair: len(pair[0].cells ^ pair[1].cells))
            taken: set[Member] = set()
            for old, new in candidates:
                before, after = self._shapes[old], self._shapes[new]
                if old not in taken and new not in taken and (common(before, after) or not (before or after)):
                    taken |= {old, new}
                    yield new, old


def _unedited(removed: Sequence[Member], added: Sequence[Member]) -> set[str]:
    """The names that have the same values on both sides."""
    before, after = ({cell for member in side for cell in member.cells} for side in (removed, added))
    return {name for name, _ in before} - {name for name, _ in before ^ after}
