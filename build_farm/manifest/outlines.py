"""Entries that the reader skips: the last build supplies their outlines, which still count in the checks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from build_farm.model.errors import ManifestError, Position, Problem
from build_farm.model.manifest import MAX_VARIANTS, Entry, KernelEntry, Manifest, Outline


class LastBuild:
    """Says what need not be read again. This base class knows no build, so everything is read."""

    def state(self, item: str) -> str:
        """The present state of an input."""
        return ""

    def unchanged_manifest(self, path: Path) -> Manifest | None:
        """The manifest with every entry skipped, if nothing in it has changed."""
        return None

    def unchanged_entries(self, path: Path, lines: Mapping[str, tuple[int, ...]]) -> Mapping[str, Outline]:
        """Given the `lines` of each entry by its digest, return the outlines of those to skip."""
        return {}


def check_variant_count(manifests: Sequence[Manifest], problems: list[Problem]) -> None:
    """Raise ManifestError, with `problems` too, if the entries list more than MAX_VARIANTS."""
    counts = [(variant_count(entry), entry.at) for manifest in manifests for entry in manifest.entries]
    counts += [(it.skipped or 0, Position(m.at.file, it.lines[0])) for m in manifests for it in m.skipped]
    if (total := sum(count for count, _ in counts)) > MAX_VARIANTS:
        count, at = f"{total:,}" if total < 10**18 else "over 10^18", max(counts, key=lambda pair: pair[0])[1]
        cause = f"the build lists {count} variants, most of them here; the limit is {MAX_VARIANTS:,}"
        problem = Problem.of("over-limit", at, cause, "shrink `matrix`, or build in parts", limit=MAX_VARIANTS)
        raise ManifestError([*problems, problem])


def variant_count(entry: Entry) -> int:
    """How many variants the entry lists, before `exclude`."""
    if not isinstance(entry, KernelEntry):
        return max(len(entry.targets), 1)
    rows = sum(row.serves(target) for row in entry.configs for target in entry.targets) or len(entry.configs)
    return rows * math.prod(map(len, (entry.signatures, *entry.matrix.values())))


def check_unique(names: Iterable[tuple[str, Position]], what: str, problems: list[Problem]) -> None:
    first: dict[str, Position] = {}
    for name, at in names:
        if name and name in first:
            cause = f"duplicate {what} name `{name}`; the first is at {first[name]}"
            problems.append(Problem.of("duplicate", at, cause, "rename one of the two", name=name))
        first.setdefault(name, at)
