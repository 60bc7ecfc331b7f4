"""The objects that `--json` prints. Their fields are public: add new ones, but never change or remove one."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from build_farm.analysis.coverage import stored_coverage
from build_farm.analysis.pairing import Member, members_of
from build_farm.model import results
from build_farm.model.abi import RawLaunch
from build_farm.model.errors import BuildFarmError, ManifestError, Problem
from build_farm.model.release import Contents
from build_farm.model.variants import Built
from build_farm.report.coverage import coverage_documents

Document = dict[str, Any]


def plan_document(plan: results.Plan) -> Document:
    variants, forecast = [_planned(variant) for variant in plan.variants], plan.forecast
    if forecast:
        for variant in variants:
            causes = forecast.causes.get(variant["id"], ())
            variant.update(cached=not causes, causes=msgspec.to_builtins(causes))
    return {
        "variants": variants,
        "against": forecast and forecast.against,
        "warnings": _problems(plan.warnings),
        "entries": msgspec.to_builtins(plan.shares),
        "estimated_seconds": plan.estimated_seconds,
        "traced": plan.traced,
        "timed": msgspec.to_builtins(plan.timed),
    }


def build_document(result: results.BuildResult) -> Document:
    return {
        "releases": result.releases,
        "compiled": result.compiled,
        "variants": [_result(variant) for variant in result.variants],
        "warnings": _problems(result.warnings),
    }


def release_document(contents: Contents) -> Document:
    root = contents.root
    toolchains = msgspec.to_builtins(root.toolchains)
    return {"name": root.name, "digest": contents.digest, "toolchains": toolchains, "libraries": root.libraries}


def built_document(built: Built) -> Document:
    document: Document = {"digest": built.digest, "size": built.size, "resources": msgspec.to_builtins(built.resources)}
    document["host_code"] = bool(built.host_code)
    if built.files:
        document["files"] = msgspec.to_builtins(built.files)
    return document


def signature_of(member: Member) -> dict[str, str]:
    """The type of each run-time argument. A C++ kernel's are known only once it is built."""
    launch = member.built and member.built.launch
    if isinstance(launch, RawLaunch) and launch.names:
        return dict(zip(launch.names, launch.types, strict=True))
    return member.signature


def variant_document(member: Member) -> Document:
    built = member.built
    assert built is not None
    launch = {"signature": signature_of(member), "launch": msgspec.to_builtins(built.launch.flattened())}
    return _variant(member) | built_document(built) | launch


def contents_document(contents: Contents) -> Document:
    members = list(members_of(contents))
    return release_document(contents) | {
        "format": contents.root.format,
        "targets": [target.name for target in contents.root.targets],
        "variants": [variant_document(member) for member in members if member.built],
        "coverage": coverage_documents(stored_coverage(contents)),
        "dropped": [
            {
                "name": item.origin.entry,
                "target": member.target.name,
                "config": item.origin.config,
                "settings": item.specialization.knobs,
                "kind": item.kind,
                "dropped_by": item.rule,
                "substitute": item.substitute and {"config": item.substitute.chosen(member.kernel)},
            }
            for member in members
            if (item := member.dropped)
        ],
    }


def starter_document(starter: results.Starter) -> Document:
    return msgspec.structs.asdict(starter)


def error_document(error: BuildFarmError) -> Document:
    problems = error.problems if isinstance(error, ManifestError) else ()
    details = {"message": str(error), "problems": _problems(problems)}
    planned = plan_document(error.plan) if isinstance(error, results.IncompletePlanError) else {}
    return {"releases": {}, "compiled": 0, "variants": [], **planned, "error": details}


def check_document(checked: results.Checked) -> Document:
    runs = [msgspec.structs.asdict(run) | {"misses": len(run.misses)} for run in checked.runs]
    return {"ok": not checked.exit_code, "misses": checked.misses, "runs": runs}


def preflight_document(findings: Sequence[results.Finding], is_ready: bool) -> Document:
    return {"ok": is_ready, "findings": msgspec.to_builtins(findings)}


def doctor_document(diagnoses: Sequence[results.Diagnosis]) -> Document:
    return {"ok": not any(item.problem for item in diagnoses), "findings": diagnoses}


def reproduction_document(reproduction: results.Reproduction) -> Document:
    return {"ok": not reproduction.failures} | msgspec.structs.asdict(reproduction)


def _problems(problems: Iterable[Problem]) -> list[Document]:
    return [
        msgspec.structs.asdict(p.at) | {"cause": p.cause, "remedy": p.remedy, "code": p.code, "fields": dict(p.fields)}
        for p in problems
    ]


def _variant(variant: results.PlannedVariant | Member) -> Document:
    """Return the fields that a planned variant and a stored one have in common."""
    return {
        "name": variant.origin.entry,
        "target": variant.target.name,
        "config": variant.origin.config,
        "rows": variant.origin.rows,
        "shapes": variant.origin.shapes,
        "kernel": str(variant.kernel),
        "signature": variant.specialization.signature(variant.kernel),
        "settings": variant.specialization.knobs,
        "general": variant.origin.general,
        "dynamic": {name: (v[0], v[-1]) for name, v in variant.specialization.dynamic(variant.kernel).items()},
    }


def _planned(variant: results.PlannedVariant) -> Document:
    at = variant.at
    return _variant(variant) | {"id": variant.id, "release": variant.release, "file": at.file, "line": at.line}


def _result(result: results.VariantResult) -> Document:
    document = _planned(result.variant) | {"status": result.status}
    if result.dropped_by:
        document["dropped_by"] = result.dropped_by
    if result.substitute:
        document["substitute"] = {"id": result.substitute.id, "config": result.substitute.config}
    if result.built:
        document["resources"] = msgspec.to_builtins(result.built.resources)
    if failure := result.failure:
        public = ("kind", "message", "log", "ir", "lacks")
        document["failure"] = {name: getattr(failure, name) for name in public} | {"rebuild": result.rebuild}
    elif result.built:
        document["digest"] = result.built.digest
    return document
