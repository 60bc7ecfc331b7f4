"""What differs between two releases besides their variants: ops' contracts, and pinned winners."""

from collections.abc import Iterator

from msgspec import Struct

from build_farm.analysis.coverage import Space
from build_farm.model.ops import Contract, Op
from build_farm.model.results import Contents
from build_farm.model.values import Config
from build_farm.model.variants import Winner

# An entry's name, and a target's.
Place = tuple[str, str]

# Of all ranges with a step. Past this, shapes that are written differently count as lost.
_MOST_STEPS = 2_000_000


class Redefinition(Struct, frozen=True, order=True):
    name: str
    target: str
    what: str


def ops_of(contents: Contents) -> dict[Place, Op]:
    return {(name, shard.target): op for shard in contents.shards for name, op in shard.ops.items()}


def _winners(contents: Contents) -> dict[Place, list[Winner]]:
    found: dict[Place, list[Winner]] = {}
    for shard in contents.shards:
        for entry in {origin.entry for variant in shard.variants for origin in variant.origins}:
            found.setdefault((entry, shard.target), []).extend(shard.winners)
    return found


def redefinitions(old: Contents, new: Contents) -> Iterator[Redefinition]:
    old_pins, new_pins, old_ops, new_ops = _winners(old), _winners(new), ops_of(old), ops_of(new)
    yield from (Redefinition(*at, "winners") for at in old_pins.keys() & new_pins if old_pins[at] != new_pins[at])
    for at in old_ops.keys() & new_ops:
        for what, field in (("contract", "contract"), ("pass", "passed"), ("constants", "constants"), ("grid", "grid")):
            if getattr(old_ops[at], field) != getattr(new_ops[at], field):
                yield Redefinition(*at, what)


def no_longer_accepted(old: Op, new: Op | None) -> tuple[Config, ...]:
    """An op serves just what its contract accepts, whatever the rows of its table would."""
    optional = [name for name, tensor in old.contract.tensors.items() if tensor.optional]
    before, after = _accepted(old.contract, optional), _accepted(new.contract, optional) if new else []
    gone = [shape for shape in before if shape not in after]
    products = (*old.contract.covers, *(new.contract.covers if new else ()))
    steps = sum(len(range(*part)) for own in products for sizes in own.values() for part in sizes.ranges if part[2] > 1)
    if not gone or steps > _MOST_STEPS:
        return tuple(gone)
    space = Space([*gone, *after])
    return space.shown(space.uncovered(space.set_of(gone), space.set_of(after), tables=False))


def _accepted(contract: Contract, optional: list[str]) -> list[Config]:
    dtypes = {name: ", ".join(own) for name, own in contract.dtypes.items()}
    tensors = {name: "absent, given" if tensor.optional else "given" for name, tensor in contract.tensors.items()}
    given = {name: tensors.get(name, "absent") for name in optional}
    return [{name: str(sizes.shown()) for name, sizes in own.items()} | dtypes | given for own in contract.covers]
