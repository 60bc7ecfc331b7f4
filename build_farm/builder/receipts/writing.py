"""Makes the receipt of a release that was just published."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from build_farm.builder.jobs import Jobs
from build_farm.builder.library_versions import Libraries
from build_farm.builder.receipts.format import EntryReceipt, PackedShard, Receipt, pack, pack_results
from build_farm.builder.receipts.reuse import Receipts
from build_farm.builder.shards import PlanResults
from build_farm.manifest.outlines import variant_count
from build_farm.model.encoding import fingerprint
from build_farm.model.errors import Problem
from build_farm.model.manifest import Manifest, Outline
from build_farm.planner.plan import Expanded
from build_farm.store.cache import Cache
from build_farm.store.publish import Published, ShardPacks
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers.dependencies import is_installed, state_of
from build_farm.workers.local_cache import OUR_FOLDER, tool_variables


class BuiltEntry(Struct):
    """One entry as the manifest lists it, on all its targets."""

    expanded: list[Expanded] = []
    built: list[PlanResults] = []
    # Its outline has the warnings from reading it.
    warnings: list[Problem] = []


class ReceiptWriter:
    def __init__(self, receipts: Receipts, manifest: Manifest, jobs: Jobs, libraries: Libraries, cache: Cache) -> None:
        self._receipts = receipts
        self._manifest = manifest
        self._jobs = jobs
        self._libraries = libraries
        self._cache = cache
        self._reused = receipts.reused.get(manifest.at.file, {})
        last = receipts.last(manifest.at.file) if self._reused else None
        self._installed = dict(last.installed) if last else {}
        self._compilers = dict(last.compilers) if last else {}

    def write(self, entries: Mapping[str, BuiltEntry], release: Published, packs: ShardPacks) -> None:
        shards_of: dict[str, list[PackedShard]] = {outline.name: [] for outline in self._manifest.outlines}
        for shard, names in packs.items():
            for name in shard.entries:
                shards_of[name].append((shard, names))
        receipts = tuple(
            replace(self._reused[outline.name], outline=outline, shards=tuple(shards_of[outline.name]))
            if outline.name in self._reused
            else self._receipt(outline, entries.get(outline.name) or BuiltEntry(), shards_of[outline.name])
            for outline in self._manifest.outlines
        )
        bare = replace(self._manifest, entries=(), outlines=())
        self._receipts.keep(Receipt(bare, self._installed, tuple(self._compilers.items()), release, receipts))

    def _receipt(self, outline: Outline, entry: BuiltEntry, shards: Sequence[PackedShard]) -> EntryReceipt:
        plans = [plan for plan, _ in entry.built]
        results = [result for _, its_results in entry.built for result in its_results]
        keys = sorted({key for plan in plans for key in self._jobs.keys_of(plan)})
        listed = {id(item.entry): variant_count(item.entry) for item in entry.expanded}
        return EntryReceipt(
            outline=replace(outline, skipped=sum(listed.values())),
            inputs=self._inputs(entry),
            segments=tuple(name for group in {group for group, _ in keys} for name in self._cache.segments(group)),
            cache_keys=pack(keys),
            shards=tuple(shards),
            toolchains=frozenset(plan.installation.toolchain for plan in plans),
            targets=tuple({plan.site.target.name: plan.site.target for plan in plans}.values()),
            libraries=frozenset(self._libraries.versions(plans)),
            messages={result.variant.id: result.failure.message for result in results if result.failure},
            warnings=tuple(entry.warnings),
            variants=len(results),
            results=pack_results(results),
            line=outline.lines[0],
            is_notable=any(result.failure or (result.built and result.built.resources.spills) for result in results),
        )

    def _inputs(self, entry: BuiltEntry) -> dict[str, str] | None:
        """Gather the entry's inputs. Return its own, and add the installed ones to those of the manifest."""
        plans = [plan for plan, _ in entry.built]
        parts = [*(item.inputs for item in entry.expanded), *map(self._jobs.inputs_of, plans)]
        # A failure that was just compiled has another log than the next build gives it.
        if not plans or not all(parts) or any(map(self._jobs.has_new_failure, plans)):
            return None
        inputs: dict[str, str] = {}
        for part in (*filter(None, parts), self._libraries.inputs(plans)):
            new = {item: state for item, state in part.items() if self._installed.get(item) != state}
            if not self._receipts.holds(new):  # It changed during the build.
                return None
            for item, state in new.items():
                path = item.partition(":")[2]
                (self._installed if is_installed(path) or path.startswith(f"{OUR_FOLDER}/") else inputs)[item] = state
        for plan in plans:
            self._compilers[plan.kernel.toolchain, tool_variables(plan.site.env)] = fingerprint(plan.installation)
        for site in (item.site for item in entry.expanded):
            for name in (name for name in site.toolchains if toolchain_named(name).is_external):
                compiler = name, tool_variables(site.env)
                self._compilers.setdefault(compiler, self._receipts.compiler_digest(compiler) or "")
        logs = (f"read:{result.failure.log}" for _, results in entry.built for result in results if result.failure)
        return inputs | {item: state_of(item) for item in logs}
