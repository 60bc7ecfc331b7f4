"""From manifests to the variants to build. Users' code is imported by templates, never here."""

import os
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from build_farm.build import protocol
from build_farm.build.diagnosis import ending
from build_farm.build.pool import Pool, retried
from build_farm.build.processes import EndedError
from build_farm.manifest import read_manifests
from build_farm.model.arguments import show_argument
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.errors import ManifestError, Problem, UsageError, did_you_mean, listing
from build_farm.model.manifest import Entry, Manifest
from build_farm.model.results import PlannedVariant
from build_farm.model.targets import TARGETS, Target, target_name
from build_farm.model.values import show_config
from build_farm.model.variants import Kernel
from build_farm.toolchains.contract import Binding

# Importing torch can take a while on a cold disk, however short the timeout for one compile is.
MIN_IMPORT_SECONDS = 60


class Family(Struct, frozen=True):
    """The variants of one entry on one target."""

    release: str
    entry: Entry
    site: protocol.Site
    kernel: Kernel
    binding: Binding
    variants: tuple[PlannedVariant, ...]


def plan(
    paths: Iterable[str | os.PathLike[str]],
    pool: Pool,
    *,
    targets: Collection[str],
    only: str | None,
    timeout: float,
    warnings_as_errors: bool = False,
) -> tuple[list[Family], tuple[Problem, ...]]:
    """The families, and the warnings. Raises ManifestError with every problem of every manifest."""
    manifests, problems = read_manifests(paths)
    wanted = set() if problems else _wanted(targets, manifests)
    # An entry with no target that we know is still looked at, for the sake of its other problems.
    work = [
        (manifest, entry, _site(manifest, entry, target))
        for manifest in manifests
        for entry in manifest.entries
        for target in entry.targets or [TARGETS["gfx942"]]
        if not wanted or target.name in wanted
    ]
    by_site: dict[protocol.Site, list[Entry]] = {}
    for _, entry, site in work:
        by_site.setdefault(site, []).append(entry)
    seconds = max(timeout, MIN_IMPORT_SECONDS)
    futures = {site: pool.threads.submit(_bind_all, pool, site, by_site[site], seconds) for site in by_site}
    bindings = {site: iter(future.result()) for site, future in futures.items()}

    families, settled = [], set()
    warnings = {warning for manifest in manifests for warning in manifest.warnings}
    for manifest, entry, site in work:
        binding = next(bindings[site])
        problems += binding.problems
        warnings.update(binding.warnings)
        if binding.problems or binding.variants or wanted:
            settled.add(id(entry))
        if binding.kernel and (variants := _variants(manifest, entry, site.target, binding, only)):
            families.append(Family(manifest.name, entry, site, binding.kernel, binding, variants))
    for entry in (entry for _, entry, _ in work if id(entry) not in settled and entry.targets):
        cause = f"the entry `{entry.name}` yields nothing: `exclude` removes every variant"
        problems.append(Problem(entry.at, cause, "loosen `exclude`, or remove the entry"))
    if warnings_as_errors:
        problems += warnings
    if problems:
        raise ManifestError(problems)
    if not families:
        raise _nothing_selected(only, manifests)
    return families, tuple(sorted(warnings))


def _wanted(targets: Collection[str], manifests: Sequence[Manifest]) -> set[str]:
    listed = {target.name for manifest in manifests for entry in manifest.entries for target in entry.targets}
    for text in targets:
        if target_name(text) not in listed:
            hint = "" if target_name(text) in TARGETS else f" {did_you_mean(target_name(text), listed, ' ')}"
            raise UsageError(
                f"--target {text}: no entry lists this target. They list: {listing(sorted(listed))}.{hint}".strip()
            )
    return set(map(target_name, targets))


def _nothing_selected(only: str | None, manifests: Sequence[Manifest]) -> UsageError:
    if only is None:
        return UsageError("there is nothing to build: `exclude` removes every variant on these targets.")
    names = (entry.name for manifest in manifests for entry in manifest.entries)
    remedy = did_you_mean(only, names, "`build-farm plan` lists the ids.")
    return UsageError(f"--only {only}: no variant has this id, and no entry this name; {remedy}")


def _site(manifest: Manifest, entry: Entry, target: Target) -> protocol.Site:
    return protocol.Site(tuple(sorted(entry.env.items())), manifest.folder, manifest.python_path, target)


def _bind_all(pool: Pool, site: protocol.Site, entries: Sequence[Entry], seconds: float) -> list[Binding]:
    def load(entry: Entry) -> Problem | None:
        try:
            return retried(lambda: pool.template(site).ask(protocol.Load(entry), protocol.Loaded, seconds)).problem
        except EndedError as ended:
            return _ended(entry, "importing", ended, seconds)

    def bind(entry: Entry) -> Binding:
        try:
            return retried(lambda: pool.template(site).ask(protocol.Bind(entry), Binding, seconds))
        except EndedError as ended:
            return Binding(problems=(_ended(entry, "reading", ended, seconds),))

    failures = [load(entry) for entry in entries]
    return [
        Binding(problems=(failure,)) if failure else bind(entry)
        for entry, failure in zip(entries, failures, strict=True)
    ]


def _ended(entry: Entry, doing: str, ended: EndedError, seconds: float) -> Problem:
    if ended.code is None:
        cause = f"{doing} `{entry.kernel}` did not finish within {seconds:g} s"
        return Problem(entry.kernel_at, cause, "raise --timeout, or mend the module")
    said = (ended.native or (ended.python if ended.code > 0 else "")).strip().splitlines()[-1:]
    cause = ": ".join([f"{doing} `{entry.kernel}` failed: the process {ending(ended.code)}", *said])
    return Problem(entry.kernel_at, cause, "check that the module can be imported with no GPU")


def _variants(
    manifest: Manifest, entry: Entry, target: Target, binding: Binding, only: str | None
) -> tuple[PlannedVariant, ...]:
    assert binding.kernel is not None
    variants = []
    for bound in binding.variants:
        # Shown values name a function by where it is, so the id outlives an edit to it.
        arguments = [show_argument(argument) for argument in bound.specialization.arguments]
        options = show_config(bound.specialization.options)
        id_ = hex_of(fingerprint(manifest.name, entry.name, target.name, arguments, options))[:12]
        if only in (None, id_, entry.name):
            what = (target, binding.kernel, bound.specialization, bound.origin)
            variants.append(PlannedVariant(id_, manifest.name, bound.at, *what, manifest=manifest.at.file))
    return tuple(variants)
