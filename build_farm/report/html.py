"""The HTML report: a single file. Users' text is JSON data, which the page's script inserts as text."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template

from build_farm.analysis.coverage import coverage_by_kernel, stored_coverage
from build_farm.analysis.occupancy import CORES, occupancy
from build_farm.analysis.pairing import Member, members_of
from build_farm.model.encoding import hex_of
from build_farm.model.errors import BuildFarmError, ManifestError, Problem
from build_farm.model.release import Contents
from build_farm.model.results import BuildResult, PlannedVariant
from build_farm.model.shapes import ENDLESS, Shape, main_variable, points, show_shapes, shown_shapes, size
from build_farm.model.targets import Target
from build_farm.model.values import show_value
from build_farm.model.variants import Built
from build_farm.report.coverage import ByKernel, coverage_lines
from build_farm.report.json_output import Document
from build_farm.report.text import as_text, drop_reason, failure_fields, headline, labelled, size_classes

_MAX_CHARTS = 16


def page_html(outcome: BuildResult | Contents | BuildFarmError, logs: Mapping[str, str]) -> str:
    """Render the page. `logs` has the compiler's output for each failed variant, by id."""
    data: Document = {"releases": {}, "targets": [], "variants": [], "problems": [], "phases": {}, "coverage": []}
    if isinstance(outcome, BuildResult):
        data |= _of_build(outcome, logs)
    elif isinstance(outcome, Contents):
        data |= _of_release(outcome)
    else:
        errors = outcome.problems if isinstance(outcome, ManifestError) else [outcome]
        data |= {"title": "The build did not run", "problems": [_problem("error", item) for item in errors]}
    _add_ranges(data["variants"])
    template, style, script = (
        files(__package__).joinpath("assets", f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    return Template(template).substitute(
        style=style,
        script=script,
        policy=f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        # Without `<`, the data cannot close its script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _of_build(result: BuildResult, logs: Mapping[str, str]) -> Document:
    names, rows = sorted({item.variant.release for item in result.variants}), []
    for item in result.variants:
        variant = item.variant
        row = _row(variant, item.status, item.built)
        row.update(id=variant.id, at=str(variant.at), seconds=round(item.seconds, 3))
        if len(names) > 1:
            row["entry"] = f"{variant.release} / {variant.name}"
        if item.failure:
            row["failure"] = _failure(headline(item), failure_fields(item), logs.get(variant.id, ""))
        rows.append(row)
    return {
        "title": ", ".join(names),
        "releases": result.releases,
        "targets": _targets([item.variant.target for item in result.variants]),
        "variants": rows,
        "problems": [_problem("warning", warning) for warning in result.warnings],
        "phases": result.phases,
        "coverage": _coverage(coverage_by_kernel(item.variant for item in result.variants if not item.failure)),
    }


def _of_release(contents: Contents) -> Document:
    members = list(members_of(contents))
    rows = [_row(member, "dropped" if member.dropped else "stored", member.built) for member in members]
    for member, row in zip(members, rows, strict=True):
        if member.dropped:
            title = f"{member.origin.entry} on {member.target.name} is dropped by `{member.dropped.rule}`"
            row.update(id=member.dropped.id, failure=_failure(title, {"dropped": drop_reason(member)}, ""))
    name, targets = contents.root.name, _targets([member.target for member in members])
    page = {"title": name, "releases": {name: contents.digest}, "targets": targets, "variants": rows}
    return page | {"coverage": _coverage(stored_coverage(contents))}


def _coverage(by_kernel: ByKernel) -> list[str]:
    return [as_text("\n".join(coverage_lines({key: coverage}))) for key, coverage in by_kernel.items()]


def _failure(title: str, fields: Mapping[str, str], log: str) -> Document:
    return {"headline": as_text(title), "text": as_text("\n".join(labelled(fields))), "log": as_text(log)}


def _problem(level: str, problem: Problem | BuildFarmError) -> Document:
    return {"level": level, "text": as_text(str(problem))}


def _targets(targets: Sequence[Target]) -> list[Document]:
    # Manifests may give one target different limits. The tightest is drawn.
    limits = {target.name: target.lds_bytes for target in sorted(set(targets), key=lambda t: -t.lds_bytes)}
    return [
        {"name": name, "lds": limits[name], "registers": CORES[name].registers_per_thread if name in CORES else None}
        for name in dict.fromkeys(target.name for target in targets)
    ]


def _row(variant: PlannedVariant | Member, status: str, built: Built | None) -> Document:
    origin = variant.origin
    row: Document = {
        "entry": origin.entry,
        "kernel": variant.kernel.name,
        "target": variant.target.name,
        "status": status,
        "config": [(name, show_value(value)) for name, value in origin.config.items()]
        + [(name, "dynamic") for name in variant.specialization.dynamic(variant.kernel)]
        + ([("assumes", origin.general)] if origin.general else [])
        + list(variant.specialization.knobs.items()),
        "tensors": size_classes(variant.specialization),
        "rows": "; ".join(origin.rows),
        "shapes": origin.covers,
    }
    if built:
        row["config"] += [("host code", built.host_code)] if built.host_code else []
        usage = built.resources
        row |= {"lds": usage.lds_bytes, "registers": usage.registers, "spills": usage.spills, "size": built.size}
        row |= {"occupancy": occupancy(usage, variant.target), "object": hex_of(built.digest)[:12]}
    return row


def _add_ranges(rows: Sequence[Document]) -> None:
    """Replace each row's shapes by their text, and add the ranges of its entry's main variable for each chart."""
    shapes: dict[str, list[Shape]] = {}
    for row in rows:
        shapes.setdefault(row["entry"], []).extend(row["shapes"])
    variables = {entry: main_variable(covers) for entry, covers in shapes.items()}
    for row in rows:
        main, ranges = variables[row["entry"]], []
        for shape in (shape for shape in row["shapes"] if main in shape):
            ends = [(part.start, None if part.stop >= ENDLESS else part[-1]) for part in shape[main].parts]
            charts = _charts({name: values for name, values in shape.items() if name != main})
            ranges += [(chart, *pair) for chart in charts for pair in ends]
        row.update(shapes=show_shapes(shown_shapes(row["shapes"])), variable=main, ranges=ranges)


def _charts(rest: Shape) -> list[str]:
    """Name a variant's charts: one for each point of its other variables, or a single one if there are many."""
    if size(rest) > _MAX_CHARTS:
        return [show_shapes(shown_shapes([rest]))]
    return [show_shapes([point]) for _, _, point in points([rest], 0, _MAX_CHARTS)]
