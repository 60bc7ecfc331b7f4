"""Decides which entries' receipts are still valid."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from build_farm.builder.options import BuildOptions
from build_farm.builder.receipts.format import Compiler, EntryReceipt, Receipt, unpack
from build_farm.builder.workdir import WorkDir
from build_farm.manifest.outlines import LastBuild
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import UsageError
from build_farm.model.manifest import Manifest, Outline
from build_farm.store.backends.base import Storage
from build_farm.store.cache import Cache, Key, Results
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers.local_cache import LocalCache

# The state of a file that cannot be read twice, such as a pipe. It never matches a current state.
_UNKNOWN = "unknown"


class Receipts(LastBuild):
    """The receipts of one build, by the manifest's path as the user gave it."""

    def __init__(
        self, options: BuildOptions, local_cache: LocalCache, store: Storage, workdir: Callable[[], WorkDir]
    ) -> None:
        self.local_cache = local_cache
        # A remote store is built in a temporary folder, and --only and --shard build only part of an entry.
        self.is_enabled = not store.remote and options.only is None and options.shard is None
        # The entries that reading skipped, by name; and the manifests that it skipped whole.
        self.reused: dict[str, dict[str, EntryReceipt]] = {}
        self.whole: dict[str, Receipt] = {}
        self._context = (os.getcwd(), store.address, sorted(options.targets), options.warnings_as_errors)
        self._store = store
        self._workdir = workdir
        self._planned_kernels: dict[str, set[tuple[str, str]]] = {}
        self.last = cache(self._last)
        self._current = cache(self._current_entries)
        self.compiler_digest = cache(self._compiler_digest)

    def state(self, item: str) -> str:
        state = self.local_cache.state(item)
        return _UNKNOWN if state == "present" and item.startswith("read:") else state

    def unchanged_manifest(self, path: Path) -> Manifest | None:
        last = self.last(file := str(path))
        if not last or len(self._current(file)) < len(last.entries) or not self.holds(last.manifest.inputs):
            return None
        self.whole[file], self.reused[file] = last, {entry.outline.name: entry for entry in last.entries}
        return replace(last.manifest, outlines=tuple(entry.outline for entry in last.entries))

    def unchanged_entries(self, path: Path, lines: Mapping[str, tuple[int, ...]]) -> Mapping[str, Outline]:
        if not (last := self.last(file := str(path))):
            return {}
        kept = {
            entry.outline.name: entry
            for entry in self._current(file)
            if entry.outline.digest in lines and (entry.can_move or lines[entry.outline.digest] == entry.outline.lines)
        }
        # Entries that share a kernel are built together, or not at all.
        changed = set(self._planned_kernels.get(file, ()))
        dropped = [entry for entry in last.entries if entry.outline.name not in kept]
        while True:
            changed.update(*(entry.kernels for entry in dropped))
            if not (dropped := [kept.pop(name) for name, entry in list(kept.items()) if entry.kernels & changed]):
                break
        self.reused[file] = kept
        return {entry.outline.digest: entry.outline for entry in kept.values()}

    def note_planned(self, file: str, kernels: Collection[tuple[str, str]]) -> bool:
        """Note kernels that were planned. True if a skipped entry has one too, so that reading must start again."""
        self._planned_kernels.setdefault(file, set()).update(kernels)
        return any(entry.kernels & self._planned_kernels[file] for entry in self.reused.get(file, {}).values())

    def holds(self, inputs: Mapping[str, str]) -> bool:
        return all(self.local_cache.state(item) == state for item, state in inputs.items())

    def entries(self) -> Iterable[EntryReceipt]:
        return (entry for reused in self.reused.values() for entry in reused.values())

    def cached_results(self) -> Results:
        """What the build cache holds for the reused entries."""
        read = cache(Cache(self._store).read)
        keys = (key for entry in self.entries() for key in unpack(entry.cache_keys, list[Key]))
        return {(group, job): read(group)[job] for group, job in keys if job in read(group)}

    def keep(self, receipt: Receipt) -> None:
        self.local_cache.keep_receipt((self._context, receipt.manifest.at.file), receipt)

    def _last(self, file: str) -> Receipt | None:
        """The manifest's receipt, if its shared inputs and compilers are unchanged, and its packs are intact."""
        last = self.local_cache.receipt((self._context, file), Receipt) if self.is_enabled else None
        if not last or not self.holds(last.installed):
            return None
        if any(self.compiler_digest(compiler) != digest for compiler, digest in last.compilers):
            return None
        packs = {name for names in last.release.packs.values() for name in names}
        # The first test keeps an invalid manifest from creating a store.
        return (
            last if packs <= self._store.scan("packs").keys() and self._workdir().objects.claim_intact(packs) else None
        )

    def _current_entries(self, file: str) -> list[EntryReceipt]:
        last, build_cache = self.last(file), Cache(self._store)
        return [
            entry
            for entry in (last.entries if last else ())
            if entry.inputs is not None
            and self.holds(entry.outline.inputs)
            and self.holds(entry.inputs)
            and all(map(build_cache.is_intact, entry.segments))
        ]

    def _compiler_digest(self, compiler: Compiler) -> str | None:
        try:
            return fingerprint(self.local_cache.installation(compiler[1], toolchain_named(compiler[0])))
        except UsageError:  # Planning reports it, if an entry still needs it.
            return None
