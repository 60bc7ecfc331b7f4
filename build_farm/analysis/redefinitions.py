"""Differences between two releases other than variants: ops' definitions and pinned autotune winners."""

from collections.abc import Iterator

from msgspec import Struct

from build_farm.model.ops import Contract, Op
from build_farm.model.release import Contents
from build_farm.model.shapes import Shape, ShapeSet, Values, main_variable
from build_farm.model.values import Config
from build_farm.model.variants import Winner

# The names of an entry and a target.
Place = tuple[str, str]


class Redefinition(Struct, frozen=True, order=True):
    name: str
    target: str
    what: str


def ops_of(contents: Contents) -> dict[Place, Op]:
    """One part of each op. All of its parts have the same contract."""
    return {(op.name, target): op for (_, target), op in _parts(contents).items()}


def _parts(contents: Contents) -> dict[Place, Op]:
    return {(key, shard.target): op for shard in contents.shards for key, op in shard.ops.items()}


def _winners(contents: Contents) -> dict[Place, list[Winner]]:
    winners: dict[Place, list[Winner]] = {}
    for shard in contents.shards:
        for entry in {origin.entry for variant in shard.variants for origin in variant.origins}:
            winners.setdefault((entry, shard.target), []).extend(shard.winners)
    return winners


def redefinitions(old: Contents, new: Contents) -> Iterator[Redefinition]:
    old_pins, new_pins, old_ops, new_ops = _winners(old), _winners(new), _parts(old), _parts(new)
    yield from (Redefinition(*at, "winners") for at in old_pins.keys() & new_pins if old_pins[at] != new_pins[at])
    yield from {
        Redefinition(old_ops[at].name, at[1], what)
        for at in old_ops.keys() & new_ops
        for what, field in (("contract", "contract"), ("pass", "passed"), ("constants", "constants"), ("grid", "grid"))
        if getattr(old_ops[at], field) != getattr(new_ops[at], field)
    }


def no_longer_accepted(old: Op, new: Op | None) -> tuple[Config, ...]:
    """Return the shapes that the old contract accepts and the new one does not. An op serves only its contract."""
    optional = [name for name, tensor in old.contract.tensors.items() if tensor.optional]
    before, after = _accepted(old.contract, optional), _accepted(new.contract, optional) if new else []
    main = main_variable(before + after)
    return ShapeSet.of(before, main).uncovered(ShapeSet.of(after, main)).shown()


def _accepted(contract: Contract, optional: list[str]) -> list[Shape]:
    """List a contract's shapes, with its dtypes and the presence of each `optional` tensor as further variables."""
    tensors = {name: ("absent", "given") if item.optional else ("given",) for name, item in contract.tensors.items()}
    choices = contract.dtypes | {name: tensors.get(name, ("absent",)) for name in optional}
    return [shape | {name: Values(others=words) for name, words in choices.items()} for shape in contract.covers]
