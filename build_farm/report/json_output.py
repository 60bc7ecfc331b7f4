"""The objects that `--json` prints. Their fields are public: add to them, and never change one."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from build_farm.model.errors import BuildFarmError, ManifestError, Problem
from build_farm.model.results import (
    BuildResult,
    Contents,
    Finding,
    Plan,
    PlannedVariant,
    Starter,
    VariantResult,
    Verification,
)
from build_farm.model.variants import Built, Kernel, Origin, Specialization

Document = dict[str, Any]


def plan_document(plan: Plan) -> Document:
    variants, forecast = [_planned(variant) for variant in plan.variants], plan.forecast
    for variant in variants if forecast else ():
        causes = forecast.causes.get(variant["id"], ()) if forecast else ()
        variant.update(cached=not causes, causes=msgspec.to_builtins(causes))
    return {
        "variants": variants,
        "against": forecast and forecast.against,
        "warnings": _problems(plan.warnings),
        "entries": msgspec.to_builtins(plan.shares),
        "estimated_seconds": plan.estimated_seconds,
        "traced": plan.traced,
    }


def build_document(result: BuildResult) -> Document:
    return {
        "releases": result.releases,
        "compiled": result.compiled,
        "variants": [_result(variant) for variant in result.variants],
        "warnings": _problems(result.warnings),
    }


def variant_document(
    target: str, kernel: Kernel, specialization: Specialization, origin: Origin, built: Built
) -> Document:
    return {
        "name": origin.entry,
        "target": target,
        "config": origin.config,
        "rows": origin.rows,
        "shapes": origin.shapes,
        "kernel": str(kernel),
        "signature": specialization.signature(kernel),
        "digest": built.digest,
        "size": built.size,
        "resources": msgspec.to_builtins(built.resources),
        "launch": msgspec.to_builtins(built.launch.flattened()),
    }


def contents_document(contents: Contents) -> Document:
    variants = [
        variant_document(shard.target, shard.kernel, variant.specialization, origin, variant.built)
        for shard in contents.shards
        for variant in shard.variants
        for origin in variant.origins
    ]
    return {
        "format": contents.root.format,
        "name": contents.root.name,
        "digest": contents.digest,
        "toolchains": msgspec.to_builtins(contents.root.toolchains),
        "targets": [target.name for target in contents.root.targets],
        "variants": variants,
        "dropped": [
            {
                "name": item.origin.entry,
                "target": shard.target,
                "config": item.origin.config,
                "kind": item.kind,
                "dropped_by": item.rule,
                "substitute": item.substitute and {"config": item.substitute.chosen(shard.kernel)},
            }
            for shard in contents.shards
            for item in shard.dropped
        ],
    }


def verification_document(verification: Verification) -> Document:
    return msgspec.structs.asdict(verification)


def starter_document(starter: Starter) -> Document:
    return msgspec.structs.asdict(starter)


def error_document(error: BuildFarmError) -> Document:
    problems = error.problems if isinstance(error, ManifestError) else ()
    return {
        "releases": {},
        "compiled": 0,
        "variants": [],
        "error": {"message": str(error), "problems": _problems(problems)},
    }


def preflight_document(findings: Sequence[Finding]) -> Document:
    return {"ok": all(item.status != "mismatch" for item in findings), "findings": msgspec.to_builtins(findings)}


def _problems(problems: Iterable[Problem]) -> list[Document]:
    return [
        {
            "file": p.at.file,
            "line": p.at.line,
            "cause": p.cause,
            "remedy": p.remedy,
            "code": p.code,
            "fields": dict(p.fields),
        }
        for p in problems
    ]


def _planned(variant: PlannedVariant) -> Document:
    return {
        "name": variant.name,
        "target": variant.target.name,
        "config": variant.config,
        "id": variant.id,
        "release": variant.release,
        "signature": variant.specialization.signature(variant.kernel),
        "file": variant.at.file,
        "line": variant.at.line,
        "rows": variant.origin.rows,
        "kernel": str(variant.kernel),
        "shapes": variant.origin.shapes,
    }


def _result(result: VariantResult) -> Document:
    document = _planned(result.variant) | {"status": result.status}
    if result.dropped_by:
        document["dropped_by"] = result.dropped_by
    if result.substitute:
        document["substitute"] = {"id": result.substitute.id, "config": result.substitute.config}
    if result.built:
        document["resources"] = msgspec.to_builtins(result.built.resources)
    if failure := result.failure:
        document["failure"] = {
            "kind": failure.kind,
            "message": failure.message,
            "log": failure.log,
            "ir": failure.ir,
            "lacks": failure.lacks,
            "rebuild": result.rebuild,
        }
    elif result.built:
        document["digest"] = result.built.digest
    return document
