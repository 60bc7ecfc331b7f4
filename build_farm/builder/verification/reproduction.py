"""Compiles a release's variants again from the manifests, with no cache, and compares the results with the release."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from build_farm.analysis.pairing import Member, members_of, missing_targets
from build_farm.builder.jobs import Request
from build_farm.builder.options import BuildOptions
from build_farm.builder.runner import run_locally
from build_farm.manifest.reader import read_manifests
from build_farm.model.encoding import canonical
from build_farm.model.errors import UsageError, listing
from build_farm.model.matching import differing_settings
from build_farm.model.release import IDENTITY, Contents, Root
from build_farm.model.results import Difference, PlannedVariant, Progress, Recompiled, Reproduction, variant_id
from build_farm.model.targets import target_name
from build_farm.model.values import value_key
from build_farm.model.variants import Built, Failed, Specialization
from build_farm.planner.plan import KernelPlan, plan_manifests, planned
from build_farm.store.store import open_store
from build_farm.toolchains.registry import toolchain_named, why_reserved
from build_farm.workers.pool import Pool

_DETAILS = {
    "source": "the source of the kernel, or of something that it reads, has changed",
    "ir": "the IR differs, so something that the kernel reads, or a setting, has changed",
    "bytes": "only the bytes differ: the source and the IR are the same",
    "launch": "the bytes are the same, but the data for launching them differs",
    "unknown": "a release of format 1 cannot tell whether the source, the IR or only the bytes differ",
}


def run_reproduction(
    options: BuildOptions, against: str | None, sample: int | None, seed: int | None, progress: Progress | None
) -> Reproduction:
    if sample is not None and sample < 1:
        raise UsageError(f"--sample cannot be {sample}: give a number above 0, or leave it out to check all.")
    manifests, problems = read_manifests(options.manifests, why_reserved)
    names = [] if problems else sorted({manifest.name for manifest in manifests})  # Planning reports the problems.
    if against and len(names) > 1:
        raise UsageError(f"--against names one release, and there are several manifests: {listing(names)}.")
    releases = {name: open_store(options.store).release(against or name) for name in names}
    contents = {name: release.contents() for name, release in releases.items()}
    stored = _stored(contents, options.targets)
    seed = None if sample is None else random.randrange(10**6) if seed is None else seed
    chosen = [stored[at] for at in draw(len(stored), sample, seed)]
    for name, member in chosen:
        assert member.built is not None
        for digest in member.built.blobs:
            releases[name].blob(digest, member.target.name)  # This checks the bytes against their digest.
    with Pool(options.threads, options.timeout, cached=False) as pool:
        _check_compilers(pool, chosen)
        plans = plan_manifests(*read_manifests(options.manifests, why_reserved), pool, options.targets).kernel_plans
        requests: dict[str, list[Request]] = {}
        for request in _requests(plans):
            variant = request.variant
            requests.setdefault(_key(variant.release, variant, contents[variant.release].root), []).append(request)
        wanted = [requests.get(_key(name, member, contents[name].root), []) for name, member in chosen]
        outcomes = _compile([request for group in wanted for request in group], pool, options, progress)
    variants = (
        _compare(name, member, contents[name].root, [(it.variant, outcomes[_job_key(it)]) for it in group])
        for (name, member), group in zip(chosen, wanted, strict=True)
    )
    lacking = () if options.targets else sorted({name for it in contents.values() for name in missing_targets(it)})
    digests = {name: release.digest for name, release in releases.items()}
    return Reproduction(digests, len(stored), seed, tuple(variants), tuple(lacking))


def draw(total: int, sample: int | None, seed: int | None) -> list[int]:
    """The places of the variants to check, in order."""
    return sorted(random.Random(seed).sample(range(total), min(sample or total, total)))


def _stored(contents: Mapping[str, Contents], targets: Sequence[str]) -> list[tuple[str, Member]]:
    """Every built variant on these targets, with its manifest's name."""
    stored = [(name, member) for name, release in contents.items() for member in members_of(release) if member.built]
    held = sorted({member.target.name for _, member in stored})
    for text in targets if contents else ():
        if target_name(text) not in held:
            raise UsageError(f"--target {text}: this store holds the release's variants for {listing(held)}.")
    wanted = set(map(target_name, targets)) or held
    return [(name, member) for name, member in stored if member.target.name in wanted]


def _check_compilers(pool: Pool, stored: Sequence[tuple[str, Member]]) -> None:
    for name, built in sorted({(name, toolchain) for name, member in stored for toolchain in member.toolchains}):
        if (here := pool.installation((), built.name).toolchain) != built:
            title = toolchain_named(built.name).title
            other = here.version if here.version != built.version else "that version with other Python sources"
            raise UsageError(
                f"the release of `{name}` was built with {title} {built.version}, and this install has {other}. "
                f"Another compiler gives other bytes: install the {title} that built it."
            )


def _requests(plans: Sequence[KernelPlan]) -> Iterator[Request]:
    """All that a build could have put into a release: the variants and their fallbacks."""
    for plan in plans:
        yield from (Request(plan, variant) for variant in plan.variants)
        for fallback in (fallback for bound in plan.bounds for fallback in bound.fallbacks):
            yield Request(plan, planned(plan.manifest, plan.site.target, plan.kernel, fallback))


def _key(name: str, variant: PlannedVariant | Member, root: Root) -> str:
    """A variant's id, with mappings sorted as a release stores them.

    For format 1 it leaves out what was not stored, so several variants may share it.
    """
    specialization, origin = msgspec.json.decode(canonical(variant.specialization), type=Specialization), variant.origin
    if root.format == 1:
        specialization, origin = replace(specialization, knobs={}), replace(origin, kind="call", ordinal=0)
    return variant_id(name, variant.target.name, variant.kernel, specialization, origin)


def _job_key(request: Request) -> tuple[str, str, str]:
    return request.plan.scope, request.plan.kernel.source, request.variant.specialization.key


def _compile(
    requests: Sequence[Request], pool: Pool, options: BuildOptions, progress: Progress | None
) -> dict[tuple[str, str, str], Built | Failed]:
    unique = list({_job_key(request): request for request in requests}.values())
    tasks = [(request.plan.site, replace(request.job(None), mode="reference")) for request in unique]
    if progress:
        progress.planned(len(requests), len(unique))
    outcomes = {}
    for at, result in run_locally(
        pool, options.limits, tasks, lambda _, result: replace(result, code=b"", files=(), log="")
    ):
        outcome = result.outcome
        outcomes[_job_key(unique[at])] = outcome.stored() if isinstance(outcome, Built) else outcome
        if progress:
            progress.finished(unique[at].variant, result.outcome, result.seconds)
    return outcomes


def _compare(
    name: str, member: Member, root: Root, results: Sequence[tuple[PlannedVariant, Built | Failed]]
) -> Recompiled:
    built, origin = member.built, member.origin
    assert built is not None
    subject = (name, origin.entry, member.target.name, str(member.kernel), origin.config, member.specialization.knobs)
    if not results:
        id_ = variant_id(name, member.target.name, member.kernel, member.specialization, origin)
        return Recompiled(id_, *subject, "missing", None, "the manifest no longer yields it", built.digest, None)
    equal = (pair for pair in results if isinstance(pair[1], Built) and pair[1].digest == built.digest)
    variant, outcome = next(equal, results[0])
    differs = _first_difference(member, variant, outcome, root)
    details = [_DETAILS[differs]] if differs else []
    if root.format > 1 and (names := differing_settings(member.specialization.knobs, variant.specialization.knobs)):
        details.append(f"it is now built with another {listing(names)}")
    if isinstance(outcome, Failed):
        detail = "\n".join([*details, f"{outcome.kind}: {outcome.message}"])
        return Recompiled(variant.id, *subject, "failed", differs, detail, built.digest, None)
    is_same = outcome.digest == built.digest and (root.format == 1 or outcome.launch == built.launch)
    status: Literal["same", "different"] = "same" if is_same else "different"
    return Recompiled(variant.id, *subject, status, differs, "\n".join(details), built.digest, outcome.digest)


def _first_difference(
    member: Member, variant: PlannedVariant, outcome: Built | Failed, root: Root
) -> Difference | None:
    built = member.built
    assert built is not None
    has_other_bytes = isinstance(outcome, Built) and outcome.digest != built.digest
    if root.format == 1:
        return "unknown" if has_other_bytes else None
    # A function among the arguments has a source too.
    old, new = (value_key((it.kernel.source, it.specialization.arguments)) for it in (member, variant))
    if root.identity == IDENTITY and old != new:
        return "source"
    if outcome.ir_digest not in ("", built.ir_digest):
        return "ir"
    if has_other_bytes:
        return "bytes"
    return "launch" if isinstance(outcome, Built) and outcome.launch != built.launch else None
