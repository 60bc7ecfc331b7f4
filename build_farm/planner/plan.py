"""From manifests to the variants to build. Users' code is imported by templates, never here."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import compress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.encoding import digest_of
from build_farm.model.errors import ManifestError, NoCompilerError, Position, Problem, UsageError, did_you_mean, listing
from build_farm.model.manifest import CallEntry, Entry, Manifest, OpEntry
from build_farm.model.results import PlannedVariant, PlanProgress, variant_id
from build_farm.model.targets import TARGETS, Target, target_name
from build_farm.model.targets.products import target_hint
from build_farm.model.variants import Kernel
from build_farm.planner.expansion import expand
from build_farm.planner.generalization import general_variants
from build_farm.planner.ops.op_entries import expand_ops
from build_farm.planner.ops.proof import Proof, prove, with_op_remedies
from build_farm.toolchains.base import Binding, Bound, Installation
from build_farm.toolchains.common.packages import shared_folder
from build_farm.toolchains.registry import toolchain_named
from build_farm.workers import protocol
from build_farm.workers.pool import Pool


class KernelPlan(Struct, frozen=True, dict=True):
    """The variants of one entry on one target."""

    manifest: Manifest
    entry: Entry
    site: protocol.Site
    kernel: Kernel
    installation: Installation
    binding: Binding
    # These two are in step, and may be fewer than the binding's.
    bounds: tuple[Bound, ...]
    variants: tuple[PlannedVariant, ...]
    # Set where the entry follows from an op, and the same for all of that op's kernel plans on the target.
    proof: Proof | None = None

    def narrowed(self, ids: Collection[str | None]) -> "KernelPlan":
        """Only the variants that have one of these ids."""
        keep = [variant.id in ids for variant in self.variants]
        return replace(self, bounds=tuple(compress(self.bounds, keep)), variants=tuple(compress(self.variants, keep)))

    @cached_property
    def scope(self) -> str:
        """Equal for plans whose jobs run the same imports and host code. No other may affect them."""
        call = (self.entry.call, self.entry.fallbacks) if isinstance(self.entry, CallEntry) else None
        return digest_of(msgspec.json.encode((self.site, self.entry.kernel, call)))


class Expanded(Struct, frozen=True):
    """One entry on one target, whether or not it has variants there."""

    manifest: Manifest
    entry: Entry
    site: protocol.Site
    # The state of each file that it depends on; None if it depends on more than files.
    inputs: dict[str, str] | None
    warnings: list[Problem]


class Planned(Struct, frozen=True):
    manifests: list[Manifest]
    expanded: list[Expanded]
    kernel_plans: list[KernelPlan]
    warnings: tuple[Problem, ...]
    traced: int
    # Several distributions have installed one compiler.
    has_mixed_installation: bool
    # Of the entries that are left out, if the caller asked to go on without them.
    problems: tuple[Problem, ...] = ()


def plan_manifests(
    manifests: list[Manifest],
    problems: list[Problem],
    pool: Pool,
    targets: Collection[str],
    only: str | None = None,
    warnings_as_errors: bool = False,
    *,
    keep_going: bool = False,
    progress: PlanProgress | None = None,
) -> Planned:
    """Raises ManifestError with every problem of every manifest, those of reading them included.

    With `keep_going`, entries whose import or trace failed are left out, if that is all that is wrong.
    """
    manifests = expand_ops(manifests, problems)
    tolerated = {"trace-failed", "import-failed", "not-found"} if keep_going and not problems else set()
    wanted = set() if problems else _wanted(targets, manifests)
    # An entry with no target that we know is still looked at, for the sake of its other problems.
    work = [
        (manifest, entry, protocol.site_for(manifest, entry, target))
        for manifest in manifests
        for entry in manifest.entries
        for target in entry.targets or [TARGETS["gfx942"]]
        if not wanted or target.name in wanted
    ]
    work = [item for item in work if item[1].name == only] or work
    work = list(_with_compilers(work, pool, problems))
    expansions, traced = expand(pool, [(site, entry) for _, entry, site in work], progress)

    kernel_plans: list[KernelPlan] = []
    expanded, settled = [], set()
    warnings = {warning for manifest in manifests for warning in manifest.warnings}
    proofs = _proofs(work, [expansion.bindings for expansion in expansions], problems)
    for (manifest, entry, site), expansion in zip(work, expansions, strict=True):
        expanded.append(Expanded(manifest, entry, site, expansion.inputs, its_warnings := list[Problem]()))
        for binding in expansion.bindings:
            problems += with_op_remedies(entry, binding) if isinstance(entry, OpEntry) else binding.problems
            its_warnings += binding.warnings
            if binding.problems or binding.variants or wanted:
                settled.add(id(entry))
            if (kernel := binding.kernel) and binding.variants:
                proof = proofs[id(entry.op)] if isinstance(entry, OpEntry) else None
                bounds = tuple(proof.labelled(binding.variants) if proof else binding.variants)
                if entry.generalize and toolchain_named(kernel.toolchain).generalizes:
                    bounds += tuple(general_variants(kernel, bounds))
                variants = tuple(planned(manifest, site.target, kernel, bound) for bound in bounds)
                its_warnings += _gap_warnings(entry, kernel, binding.gaps)
                installation = pool.installation(site.env, kernel.toolchain)
                plan = KernelPlan(manifest, entry, site, kernel, installation, binding, bounds, variants, proof)
                kernel_plans.append(plan if only in (None, entry.name) else plan.narrowed([only]))
    kernel_plans = [plan for plan in kernel_plans if plan.variants]
    for entry in (entry for _, entry, _ in work if id(entry) not in settled and entry.targets):
        cause = f"the entry `{entry.name}` yields nothing: `exclude` removes every variant"
        problems.append(Problem(entry.at, cause, "loosen `exclude`, or remove the entry", "empty"))
    if not (problems or wanted or only):
        problems += _unknown_names(kernel_plans)
    mixed = list(_installation_warnings(kernel_plans))
    warnings.update(mixed, *(item.warnings for item in expanded))
    if warnings_as_errors:
        problems += warnings
    can_go_on = kernel_plans and {item.code for item in problems} <= tolerated
    if problems and not can_go_on:
        raise ManifestError(problems)
    if not (kernel_plans or any(manifest.skipped for manifest in manifests)):
        raise _nothing_selected(only, manifests)
    return Planned(manifests, expanded, kernel_plans, tuple(sorted(warnings)), traced, bool(mixed), tuple(problems))


def _with_compilers(
    work: Sequence[tuple[Manifest, Entry, protocol.Site]], pool: Pool, problems: list[Problem]
) -> Iterator[tuple[Manifest, Entry, protocol.Site]]:
    """Locate the compiler of each item. One that has none is a problem, and is left out."""
    for manifest, entry, site in work:
        try:
            yield manifest, entry, pool.located(site)
        except NoCompilerError as error:
            problems.append(
                Problem.of("not-found", entry.kernel_at, error.cause, error.remedy, name=site.toolchains[0])
            )


def _proofs(
    work: Sequence[tuple[Manifest, Entry, protocol.Site]],
    bindings: Sequence[Sequence[Binding]],
    problems: list[Problem],
) -> dict[int, Proof | None]:
    """For each op on each target, by the identity of the value that its entries share."""
    parts: dict[int, list[tuple[OpEntry, Binding]]] = {}
    for (_, entry, _), entry_bindings in zip(work, bindings, strict=True):
        if isinstance(entry, OpEntry):
            parts.setdefault(id(entry.op), []).append((entry, entry_bindings[0]))
    return {key: prove(entries, problems) for key, entries in parts.items()}


def _wanted(targets: Collection[str], manifests: Sequence[Manifest]) -> set[str]:
    listed = {target.name for manifest in manifests for entry in manifest.entries for target in entry.targets}
    listed.update(name for manifest in manifests for outline in manifest.skipped for name in outline.targets)
    for text in targets:
        if target_name(text) not in listed:
            raise UsageError(f"--target {text}: no entry lists this target; {target_hint(text, sorted(listed))}")
    return set(map(target_name, targets))


def _nothing_selected(only: str | None, manifests: Sequence[Manifest]) -> UsageError:
    if only is None:
        return UsageError("there is nothing to build: `exclude` removes every variant on these targets.")
    names = (entry.name for manifest in manifests for entry in manifest.entries)
    remedy = did_you_mean(only, names, "`build-farm plan` lists the ids.")
    return UsageError(f"--only {only}: no variant has this id, and no entry this name; {remedy}")


def _unknown_names(kernel_plans: Sequence[KernelPlan]) -> Iterator[Problem]:
    """A misspelled `known_failures` rule. Its names can be checked only against the kernels that were found."""
    by_entry: dict[tuple[Position, str], list[KernelPlan]] = {}
    for kernel_plan in kernel_plans:
        by_entry.setdefault((kernel_plan.entry.at, kernel_plan.entry.name), []).append(kernel_plan)
    for its_plans in by_entry.values():
        entry, kernels_of_entry = its_plans[0].entry, [plan.kernel for plan in its_plans]
        known = {"target", "kernel"}.union(*((*k.options, *k.foreign_options) for k in kernels_of_entry))
        known |= {
            parameter.name for kernel in kernels_of_entry for parameter in kernel.parameters if parameter.constexpr
        }
        plans = its_plans if entry.dynamic else []
        dynamic = {name for plan in plans for it in plan.bounds for name in it.specialization.dynamic(plan.kernel)}
        for setting in (setting for setting in entry.dynamic if setting.value not in dynamic):
            constexprs = {p.name for k in kernels_of_entry for p in k.parameters if p.constexpr}
            cause = f"`{setting.value}` cannot be dynamic: it is not a whole-number constexpr of this entry's kernels"
            remedy = "remove it" if setting.value in constexprs else did_you_mean(setting.value, constexprs)
            yield Problem.of("unknown-key", setting.at, cause, remedy, name=setting.value)
        for name, setting in (item for rule in entry.known_failures for item in rule.settings.items()):
            if name not in known:
                cause = f"unknown key `{name}` in `known_failures`"
                yield Problem.of("unknown-key", setting.at, cause, did_you_mean(name, known), name=name)


def _installation_warnings(plans: Sequence[KernelPlan]) -> Iterator[Problem]:
    users = {name: plan for plan in reversed(plans) for name in toolchain_named(plan.kernel.toolchain).packages}
    for package, plan in users.items():
        if conflict := shared_folder(package):
            yield Problem.of("conflict", plan.manifest.at, *conflict, name=package)


def _gap_warnings(entry: Entry, kernel: Kernel, gaps: Sequence[str]) -> Iterator[Problem]:
    if gaps:
        cause = (
            f"the identity of {kernel.name} is incomplete: its code {listing(gaps, 4)}. Serving cannot tell from the "
            "sources whether it changed, so it runs the front end at each variant's first launch and compares the IR"
        )
        remedy = "to avoid that, compute such values outside the kernel and its helpers, and pass them as constexprs"
        yield Problem.of("incomplete-identity", entry.kernel_at, cause, remedy, name=kernel)


def planned(manifest: Manifest, target: Target, kernel: Kernel, bound: Bound) -> PlannedVariant:
    id_ = variant_id(manifest.name, target.name, kernel, bound.specialization, bound.origin)
    return PlannedVariant(
        id_, manifest.name, bound.at, target, kernel, bound.specialization, bound.origin, manifest.at.file
    )
