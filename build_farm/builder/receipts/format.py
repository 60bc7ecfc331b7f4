"""What a receipt holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import msgspec
import zstandard
from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.errors import Position, Problem
from build_farm.model.manifest import Manifest, Outline
from build_farm.model.release import ShardRef
from build_farm.model.results import PlannedVariant, VariantResult
from build_farm.model.targets import Target
from build_farm.model.variants import Built, Kernel, Origin, Specialization, Toolchain
from build_farm.store.publish import Published

T = TypeVar("T")

# A toolchain's name, and the variables of a manifest's `env` that choose its tools.
Compiler = tuple[str, tuple[tuple[str, str], ...]]
# A shard, and the packs that hold it and its code objects.
PackedShard = tuple[ShardRef, frozenset[str]]


class EntryReceipt(Struct, frozen=True):
    """One entry as the manifest lists it, on all its targets."""

    outline: Outline
    # The state of each input that is not installed. None if it depends on more than files, and must be built each time.
    inputs: dict[str, str] | None
    # The build cache's segments that hold its results, and its keys there, which are packed.
    segments: tuple[str, ...]
    cache_keys: bytes
    # Its part of the release.
    shards: tuple[PackedShard, ...]
    toolchains: frozenset[Toolchain]
    targets: tuple[Target, ...]
    libraries: frozenset[tuple[str, str]]
    messages: dict[str, str]
    # Its part of the build's result. The results are packed, and the entry was on this line then.
    warnings: tuple[Problem, ...]
    variants: int
    results: bytes
    line: int
    # Some variant is dropped or spills, so that even the shortest report names it.
    is_notable: bool

    @property
    def kernels(self) -> set[tuple[str, str]]:
        """Each kernel's target and identity. Entries that have one in common may share a shard, or conflict."""
        return {(shard.target, shard.source) for shard, _ in self.shards}

    @property
    def can_move(self) -> bool:
        """Whether it stays valid if the entry moves to other lines. The text of a warning or a log may name a line."""
        return not (self.warnings or self.outline.warnings or self.messages)

    def unpacked(self, manifest: Manifest, line: int) -> Iterator[VariantResult]:
        """Yield its results, for the entry on this line."""
        file, shift = manifest.at.file, line - self.line
        for target, kernel, rows in unpack(self.results, list[_Run]):
            for row in rows:
                if isinstance(row, VariantResult):
                    yield row
                    continue
                id_, at, specialization, origin, built = row
                at = Position(file, at.line + shift) if shift and at.file == file else at
                variant = PlannedVariant(id_, manifest.name, at, target, kernel, specialization, origin, file)
                yield VariantResult(variant, "cached", built)


class Receipt(Struct, frozen=True):
    """The last release of one manifest in one store."""

    # With no entries and no outlines.
    manifest: Manifest
    # The inputs that are installed files, and each compiler's digest. If one changes, no entry is reused.
    installed: dict[str, str]
    compilers: tuple[tuple[Compiler, str], ...]
    release: Published
    entries: tuple[EntryReceipt, ...]


# Adjacent results of one kernel and target. One that built is a tuple, which is several times as quick to decode.
_Run = tuple[Target, Kernel, list[tuple[str, Position, Specialization, Origin, Built] | VariantResult]]


def pack_results(results: Sequence[VariantResult]) -> bytes:
    """Pack results as a later build reports them."""

    def rows(run: Iterable[VariantResult]) -> Iterator[object]:
        for result in run:
            it = result.variant
            is_dropped = result.status == "dropped"
            yield (
                replace(result, seconds=0.0)
                if is_dropped
                else (it.id, it.at, it.specialization, it.origin, result.built)
            )

    runs = groupby(results, lambda result: (id(result.variant.target), id(result.variant.kernel)))
    listed = (list(run) for _, run in runs)
    return pack([(run[0].variant.target, run[0].variant.kernel, list(rows(run))) for run in listed])


def pack(value: object) -> bytes:
    return zstandard.compress(msgspec.json.encode(value))


def unpack(data: bytes, kind: type[T]) -> T:
    return msgspec.json.decode(zstandard.decompress(data), type=kind)
