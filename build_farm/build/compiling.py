"""An outcome for every planned variant: from the build cache, or else from a worker."""

import os
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from build_farm.build import keys
from build_farm.build.planning import Family
from build_farm.build.pool import Pool
from build_farm.build.scheduling import Attempt, Caps, run_jobs
from build_farm.model.limits import overruns
from build_farm.model.results import PlannedVariant, Progress, VariantResult
from build_farm.model.values import show_config
from build_farm.model.variants import Built, Failed
from build_farm.store.cache import Cache
from build_farm.store.objects import Objects
from build_farm.store.storage import Storage
from build_farm.toolchains.contract import Job

Key = tuple[str, str]


class Compilation(Struct, frozen=True):
    # One list for each family, in the order of its variants.
    results: list[list[VariantResult]]
    compiled: int


def compile_all(
    families: Sequence[Family], pool: Pool, storage: Storage, objects: Objects, caps: Caps, progress: Progress | None
) -> Compilation:
    cache = Cache(storage)
    keyed = _keys(families, pool)
    wanted: dict[Key, tuple[Family, PlannedVariant]] = {}
    for family, family_keys in zip(families, keyed, strict=True):
        for variant, key in zip(family.variants, family_keys, strict=True):
            wanted.setdefault(key, (family, variant))

    groups = {group: cache.read(group) for group in {group for group, _ in wanted}}
    hits = {(group, job): groups[group][job] for group, job in wanted if job in groups[group]}
    sound = objects.sound({built.digest for built in hits.values()})
    outcomes: dict[Key, Built | Failed] = {key: built for key, built in hits.items() if built.digest in sound}
    missing = [key for key in wanted if key not in outcomes]
    if progress:
        progress.planned(sum(map(len, keyed)), len(missing))

    def keep(index: int, attempt: Attempt) -> Built | Failed:
        group, job = missing[index]
        if isinstance(attempt.outcome, Failed):
            return _logged(storage, wanted[group, job][1], attempt.outcome, attempt.log)
        objects.stage(attempt.code)
        cache.add(group, {job: attempt.outcome})
        return attempt.outcome

    jobs = [
        (family.site, Job(family.entry.kernel, family.kernel.source, variant.specialization, family.binding.files))
        for family, variant in map(wanted.__getitem__, missing)
    ]
    fresh: dict[str, dict[str, Built]] = {group: {} for group in groups}
    for index, outcome, seconds in run_jobs(pool, jobs, caps, keep):
        group, job = key = missing[index]
        outcomes[key] = outcome
        if isinstance(outcome, Built):
            fresh[group][job] = outcome
        if progress:
            family, variant = wanted[key]
            misfit = _misfit(family, outcome) if isinstance(outcome, Built) else None
            progress.finished(variant, misfit or outcome, seconds)
    for group, results in fresh.items():
        cache.merge(group, results)

    ran = set(missing)
    return Compilation(
        [
            [
                _result(family, v, outcomes[key], key in ran, storage)
                for v, key in zip(family.variants, own, strict=True)
            ]
            for family, own in zip(families, keyed, strict=True)
        ],
        # A kernel that the front end rejects never reaches a back end.
        compiled=sum(getattr(outcomes[key], "kind", None) != "source" for key in missing),
    )


def _keys(families: Sequence[Family], pool: Pool) -> list[list[Key]]:
    groups = (keys.group_key(family, pool.installation(family.site.env)) for family in families)
    return [
        [(group, keys.job_key(variant.specialization)) for variant in family.variants]
        for family, group in zip(families, groups, strict=True)
    ]


def _result(
    family: Family, variant: PlannedVariant, outcome: Built | Failed, ran: bool, storage: Storage
) -> VariantResult:
    if isinstance(outcome, Failed):
        return VariantResult(variant, "failed", failure=outcome)
    if misfit := _misfit(family, outcome):
        usage = show_config(msgspec.structs.asdict(outcome.resources), "\n")
        return VariantResult(variant, "failed", outcome, _logged(storage, variant, misfit, usage))
    return VariantResult(variant, "built" if ran else "cached", outcome)


def _misfit(family: Family, built: Built) -> Failed | None:
    found = overruns(built.resources, family.site.target, family.entry.limits)
    if not found:
        return None
    cause = f"over the limit on {' and '.join(dict.fromkeys(overrun.label for overrun in found))}"
    remedy = f"{found[0].remedy}, or exclude this config for {family.site.target.name}"
    return Failed("resources", "\n".join(map(str, found)), cause, remedy)


def _logged(storage: Storage, variant: PlannedVariant, failure: Failed, output: str) -> Failed:
    name = f"logs/{variant.id}.log"
    heading = f"{variant.at}  {variant.name} on {variant.target.name}  {show_config(variant.config)}"
    text = f"{heading}\n{failure.kind}: {failure.message}\n\n{output}\n"
    storage.write(name, text.encode(errors="backslashreplace"), durable=False)
    return msgspec.structs.replace(failure, log=os.path.abspath(os.path.join(storage.location, name)))
