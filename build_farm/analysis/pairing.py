"""Pairs each new variant with the old one that it replaces. `diff` and `plan` explain changes from these pairs."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.arguments import Argument, show_argument
from build_farm.model.release import IDENTITY, RELEASE_FORMAT, Contents, Dropped
from build_farm.model.shapes import ENDLESS, ShapeSet, Values, main_variable
from build_farm.model.targets import Target
from build_farm.model.values import Config, show_value
from build_farm.model.variants import Built, Kernel, Origin, Specialization, Toolchain

K = TypeVar("K")
Sides = tuple[list["Member"], list["Member"]]

# Beyond this many comparisons, variants are paired in their order.
_MAX_COMPARISONS = 250_000


class Member(Struct, frozen=True, eq=False, dict=True):
    """One entry's use of a variant, with all its inputs. A planned member is neither built nor dropped."""

    target: Target
    kernel: Kernel
    environment: str
    toolchains: tuple[Toolchain, ...]
    specialization: Specialization
    origin: Origin
    built: Built | None = None
    dropped: Dropped | None = None
    # Its release's. Format 1 has no compiler settings, and sources compare only within one version of identity.
    format: int = RELEASE_FORMAT
    identity: int = IDENTITY

    @cached_property
    def code(self) -> Built | None:
        """What was built, whatever it was built from."""
        return self.built and replace(self.built, ir_digest="")

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        names = (parameter.name for parameter in self.kernel.parameters)
        return dict(zip(names, self.specialization.arguments, strict=True))

    @cached_property
    def signature(self) -> dict[str, str]:
        return self.specialization.signature(self.kernel)

    @cached_property
    def settings(self) -> dict[str, str]:
        options = {name: show_value(value) for name, value in self.specialization.options.items()}
        constexprs = {name: show_argument(item) for name, item in self.arguments.items() if name not in self.signature}
        return options | constexprs

    @cached_property
    def call_cells(self) -> frozenset[tuple[str, str]]:
        """Every argument and option as a name and its text."""
        return frozenset((*self.signature.items(), *self.settings.items()))

    @cached_property
    def cells(self) -> frozenset[tuple[str, str]]:
        """Those, and the compiler settings. Similar variants share most of them."""
        return self.call_cells.union(self.specialization.knobs.items())


class Pair(Struct, frozen=True):
    """An old variant and its replacement; either may be missing. With `same`, both have one signature and config."""

    old: Member | None
    new: Member | None
    same: bool = False
    # The shapes that moved from `old` to `new`. With `same`, the shapes that no other variant lost or gained.
    gained: tuple[Config, ...] = ()
    lost: tuple[Config, ...] = ()


def members_of(contents: Contents) -> Iterator[Member]:
    targets = {target.name: target for target in contents.root.targets}
    member = partial(Member, format=contents.root.format, identity=contents.root.identity)
    for shard in contents.shards:
        toolchains = tuple(item for item in contents.root.toolchains if item.name == shard.kernel.toolchain)
        inputs = (targets[shard.target], shard.kernel, shard.environment, toolchains)
        for variant in shard.variants:
            yield from (member(*inputs, variant.specialization, origin, variant.built) for origin in variant.origins)
        yield from (member(*inputs, item.specialization, item.origin, dropped=item) for item in shard.dropped)


def missing_targets(contents: Contents) -> set[str]:
    """Return the release's targets that its store does not hold."""
    return {shard.target for shard in contents.root.shards} - {shard.target for shard in contents.shards}


def by_entry(old: Iterable[Member], new: Iterable[Member]) -> list[tuple[tuple[str, str], Sides]]:
    """Group the old and the new members by entry and target."""
    return sorted(_grouped(old, new, lambda member: (member.origin.entry, member.target.name)).items())


def _grouped(old: Iterable[Member], new: Iterable[Member], key: Callable[[Member], K]) -> dict[K, Sides]:
    groups: dict[K, Sides] = {}
    for side, members in enumerate((old, new)):
        for member in members:
            groups.setdefault(key(member), ([], []))[side].append(member)
    return groups


class Pairing:
    """Pairs the variants of one entry and target: first equal ones, then by the shapes they serve, then by likeness."""

    def __init__(self, old: Sequence[Member], new: Sequence[Member]) -> None:
        # A plan and a release list variants in different orders, and must give the same pairs.
        self._old, self._new = (sorted(side, key=lambda member: sorted(member.cells)) for side in (old, new))
        main = main_variable(shape for member in (*old, *new) for shape in member.origin.covers)
        self._shapes = {member: ShapeSet.of(member.origin.covers, main) for member in (*old, *new)}
        self._twins: dict[Member, Member] = {}
        # A host function may launch several closures of one kernel, which differ only in their source or IR.
        self._find_twins(lambda m: (m.kernel.source, m.specialization.program, m.kernel.name, m.cells))
        self._find_twins(lambda m: (m.kernel.name, m.cells, m.built and m.built.digest))
        if any(member.format == 1 for member in (*old, *new)):  # Only the code tells which settings it had.
            self._find_twins(lambda m: (m.kernel.name, m.call_cells, m.built and m.built.digest))
        self._find_twins(lambda m: (m.kernel.name, m.cells))
        self._find_twins(lambda m: (m.kernel.name, m.call_cells))

    def pairs(self) -> list[Pair]:
        unpaired = self._shapes | {m: self._shapes[m] - self._shapes[twin] for m, twin in self._twins.items()}
        pairs = list(self._moves(unpaired))
        paired = {*self._twins, *(member for pair in pairs for member in (pair.old, pair.new))}
        removed, added = ([member for member in side if member not in paired] for side in (self._old, self._new))
        edits = dict(self._edits(removed, added, _unchanged_names(removed, added)))
        edited = set(edits.values())
        edits |= self._edits([m for m in removed if m not in edited], [m for m in added if m not in edits], set())
        edited = set(edits.values())
        pairs += [Pair(edits.get(member), member, gained=member.origin.shapes) for member in added]
        pairs += [Pair(member, None, lost=member.origin.shapes) for member in removed if member not in edited]
        twins = ((self._twins[member], member) for member in self._new if member in self._twins)
        return pairs + [Pair(old, new, True, unpaired[new].shown(), unpaired[old].shown()) for old, new in twins]

    def _find_twins(self, key: Callable[[Member], Hashable]) -> None:
        """Pair the old and new members that have the same key and no twin yet."""
        old, new = ([member for member in side if member not in self._twins] for side in (self._old, self._new))
        for olds, news in _grouped(old, new, key).values():
            self._twins.update([*zip(olds, news, strict=False), *zip(news, olds, strict=False)])

    def _moves(self, unpaired: dict[Member, ShapeSet]) -> Iterator[Pair]:
        """Pair variants between which shapes moved, and remove those shapes from `unpaired`."""

        def spans(member: Member) -> Iterator[tuple[Hashable, int, int]]:
            for rest, values in unpaired[member].groups.items():
                yield (member.kernel.name, *member.signature.values(), rest), *_bounds(values)

        lost = {member: unpaired[member] for member in self._old}
        index: dict[Hashable, list[tuple[Member, int, int]]] = {}
        for member in self._old:
            for key, low, high in spans(member):
                index.setdefault(key, []).append((member, low, high))
        for new in self._new:
            candidates = {
                old: None
                for key, start, stop in spans(new)
                for old, low, high in index.get(key, ())
                if low < stop and start < high
            }
            for old in sorted(candidates, key=lambda old: len(old.cells ^ new.cells)):
                if moved := unpaired[new] & lost[old]:
                    unpaired[new], unpaired[old] = unpaired[new] - moved, unpaired[old] - moved
                    yield Pair(old, new, gained=moved.shown())

    def _edits(self, removed: list[Member], added: list[Member], fixed: set[str]) -> Iterator[tuple[Member, Member]]:
        """Pair each added variant with the most similar removed one that has the same values for `fixed`."""

        def key(member: Member) -> Hashable:
            return member.kernel.name, member.origin.fallback, frozenset(c for c in member.cells if c[0] in fixed)

        for olds, news in _grouped(removed, added, key).values():
            if len(olds) * len(news) > _MAX_COMPARISONS:
                candidates = list(zip(olds, news, strict=False))
            else:
                candidates = [(old, new) for old in olds for new in news]
                candidates.sort(key=lambda pair: len(pair[0].cells ^ pair[1].cells))
            taken: set[Member] = set()
            for old, new in candidates:
                before, after = self._shapes[old], self._shapes[new]
                if old not in taken and new not in taken and (before & after or not (before or after)):
                    taken |= {old, new}
                    yield new, old


def _bounds(values: Values) -> tuple[int, int]:
    """Return a start and a stop around the values, for a quick test of overlap."""
    return (-ENDLESS, ENDLESS) if values.others else (values.ranges[0][0], max(stop for _, stop, _ in values.ranges))


def _unchanged_names(removed: Sequence[Member], added: Sequence[Member]) -> set[str]:
    """Return the names that have the same values on both sides."""
    before, after = ({cell for member in side for cell in member.cells} for side in (removed, added))
    return {name for name, _ in before} - {name for name, _ in before ^ after}
