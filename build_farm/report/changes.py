"""Renders a diff as text, Markdown and JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from build_farm.analysis.coverage import stored_coverage
from build_farm.analysis.diff import Change, Diff, Loss
from build_farm.analysis.occupancy import occupancy
from build_farm.analysis.pairing import Member
from build_farm.analysis.rebuild_causes import toolchain_change
from build_farm.model.encoding import hex_of
from build_farm.model.errors import listing
from build_farm.model.results import Coverage
from build_farm.model.shapes import show_shapes
from build_farm.report import markdown
from build_farm.report.coverage import coverage_documents, coverage_fields
from build_farm.report.json_output import Document, built_document, release_document
from build_farm.report.markdown import code
from build_farm.report.text import config_line, counted, drop_reason, labelled, table

_FIGURES = ("LDS", "registers", "spills", "occupancy", "size")
_REGRESSIONS = {"spills": "new spills", "dropped": "now dropped", "occupancy": "lower occupancy"}
_TALLY = ("entry", "target", "changed", "added", "removed", "regressions")


def diff_lines(diff: Diff) -> Iterator[str]:
    for side, contents in (("old", diff.old), ("new", diff.new)):
        yield f"{side}  {contents.root.name}  {contents.digest}"
    worse, rest = _split(diff)
    yield from ("", f"== {counted(len(worse) + len(diff.lost), 'regression')}") if worse or diff.lost else ()
    for loss in diff.lost:
        yield f"lost     {loss.entry} on {loss.target} no longer serves {_lost(loss)}"
    yield from (line for change in worse for line in _change_lines(change))
    yield from ("", f"== {counted(len(rest), 'other change')}") if rest else ()
    yield from (line for change in rest for line in _change_lines(change))
    yield ""
    yield from table(_TALLY, _tally(diff)) if diff.changes else ()
    yield from (f"{label}: {text}" for label, text in _notes(diff))
    yield _summary(diff)
    yield from (f"failed: {violation}" for violation in diff.violations)


def diff_markdown(diff: Diff) -> Iterator[str]:
    """Render a diff as Markdown that fits a pull-request comment, however many variants changed."""
    old, new = (code(f"{side.root.name} {hex_of(side.digest)[:12]}") for side in (diff.old, diff.new))
    yield from (f"### Kernels: {old} → {new}", "", _summary(diff), "")
    yield from (f"- **Failed:** {code(violation)}" for violation in diff.violations)
    yield from (f"- {label}: {code(text)}" for label, text in _notes(diff))
    tally = [(code(entry), code(target), *counts) for entry, target, *counts in _tally(diff)]
    yield from markdown.table("", _TALLY, tally, 5_000)
    losses = [(code(loss.entry), code(loss.target), code(_lost(loss))) for loss in diff.lost]
    yield from markdown.table("Lost coverage", ("entry", "target", "no longer serves"), losses, 8_000)
    heading = ("", "variant", "cause", "shapes", *_FIGURES)
    for title, changes in zip(("Regressions", "Other changes"), _split(diff), strict=True):
        yield from markdown.table(title, heading, [_change_row(change) for change in changes], 22_000)


def diff_document(diff: Diff) -> Document:
    return {
        "old": release_document(diff.old),
        "new": release_document(diff.new),
        "counts": _counts(diff),
        "changes": [
            {
                "kind": change.kind,
                "name": change.member.origin.entry,
                "target": change.member.target.name,
                "kernel": str(change.member.kernel),
                "regressions": change.regressions,
                "causes": msgspec.to_builtins(change.causes),
                "shapes": change.shapes,
                "old": change.old and _side(change.old),
                "new": change.new and _side(change.new),
            }
            for change in diff.changes
        ],
        "lost": [
            {
                "name": loss.entry,
                "target": loss.target,
                "shapes": loss.shapes,
                "signatures": [{"kernel": kernel, "signature": types} for kernel, types in loss.signatures],
            }
            for loss in diff.lost
        ],
        "coverage": {
            side: coverage_documents(stored_coverage(contents))
            for side, contents in (("old", diff.old), ("new", diff.new))
        },
        "redefined": msgspec.to_builtins(diff.redefined),
        "not_compared": diff.not_compared,
        "violations": diff.violations,
    }


def _side(member: Member) -> Document:
    document: Document = {"config": member.origin.config, "signature": member.signature, "rows": member.origin.rows}
    if member.dropped:
        return document | {"dropped_by": member.dropped.rule, "kind": member.dropped.kind}
    assert member.built is not None
    return document | built_document(member.built) | {"occupancy": occupancy(member.built.resources, member.target)}


def _split(diff: Diff) -> tuple[list[Change], list[Change]]:
    """Separate the regressions from the other changes."""
    return [c for c in diff.changes if c.regressions], [c for c in diff.changes if not c.regressions]


def _counts(diff: Diff) -> dict[str, int]:
    kinds = Counter(change.kind for change in diff.changes)
    return {kind: kinds[kind] for kind in ("changed", "added", "removed")} | {"unchanged": diff.unchanged}


def _summary(diff: Diff) -> str:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in _counts(diff).items())
    return f"{counts}; {counted(len(_split(diff)[0]) + len(diff.lost), 'regression')}"


def _notes(diff: Diff) -> Iterator[tuple[str, str]]:
    if diff.old.root.toolchains != diff.new.root.toolchains:
        yield "toolchain", toolchain_change(diff.old.root.toolchains, diff.new.root.toolchains)
    was_built, is_built = diff.old.root.libraries, diff.new.root.libraries
    # Format 1 did not record them.
    for name in sorted({*was_built, *is_built}) if min(diff.old.root.format, diff.new.root.format) > 1 else ():
        if was_built.get(name) != is_built.get(name):
            yield "library", f"{name} {was_built.get(name, 'none')} -> {is_built.get(name, 'none')}"
    if diff.redefined:
        yield "also changed", listing(f"the {item.what} of {item.name} on {item.target}" for item in diff.redefined)
    old, new = stored_coverage(diff.old), stored_coverage(diff.new)
    for (entry, target, kernel), coverage in new.items():
        before = old.get((entry, target, kernel))
        if before and _reach(before) != _reach(coverage):
            (covers, misses), was = coverage_fields(coverage).values(), coverage_fields(before)["covers"]
            yield "coverage", f"{entry} on {target}, {kernel} covers {covers} (was {was}); misses {misses}"
    if diff.not_compared:
        yield "not compared, because a store lacks them", listing(diff.not_compared)


def _reach(coverage: Coverage) -> object:
    """What a reviewer must see change. More or fewer configs show as variants."""
    return coverage.general == coverage.configs, coverage.general > 0, coverage.dynamic


def _tally(diff: Diff) -> list[Sequence[str]]:
    counts: dict[tuple[str, str], Counter[str]] = {(x.entry, x.target): Counter(regressions=1) for x in diff.lost}
    for change in diff.changes:
        row = counts.setdefault((change.member.origin.entry, change.member.target.name), Counter())
        row.update({change.kind: 1, "regressions": bool(change.regressions)})
    return [(*key, *(f"{counts[key][name]:,}" for name in _TALLY[2:])) for key in sorted(counts)]


def _lost(loss: Loss) -> str:
    signatures = [f"{kernel}({', '.join(map(': '.join, types.items()))})" for kernel, types in loss.signatures]
    return listing([*(show_shapes([shape]) for shape in loss.shapes), *signatures], 8, "; ")


def _shapes(change: Change) -> str:
    """Format a change's shapes with M first; a release stores variables in sorted order."""
    return show_shapes([dict(sorted(shape.items(), key=lambda item: item[0] != "M")) for shape in change.shapes])


def _figures(change: Change, arrow: str) -> list[str]:
    """Format each of `_FIGURES`, as old and new value where it changed."""

    def of(member: Member) -> list[str]:
        if member.built is None:
            return ["-"] * len(_FIGURES)
        usage, waves = member.built.resources, occupancy(member.built.resources, member.target)
        counts = [f"{number:,}" for number in (usage.lds_bytes, usage.registers, usage.spills)]
        return [*counts, "?" if waves is None else f"{waves:g}", f"{member.built.size:,}"]

    sides = [of(member) for member in (change.old, change.new) if member]
    return [arrow.join(dict.fromkeys(values)) for values in zip(*sides, strict=True)]


def _remarks(change: Change) -> list[str]:
    remarks = [_REGRESSIONS[name] for name in change.regressions]
    same = change.old and change.new and change.new.built and change.old.code == change.new.code
    is_host_code = any(side and side.built and side.built.host_code for side in (change.old, change.new))
    return (remarks or (["same code"] if same else [])) + (["host code"] if is_host_code else [])


def _changed_files(change: Change) -> str:
    old, new = ({f.path: f.digest for f in m.built.files} if m and m.built else {} for m in (change.old, change.new))
    paths = sorted(path for path in old | new if old.get(path) != new.get(path))
    words = ("added" if path not in old else "removed" if path not in new else "changed" for path in paths)
    return listing(map(" ".join, zip(words, paths, strict=True)), 12, "\n") if paths else ""


def _change_lines(change: Change) -> Iterator[str]:
    member, remarks = change.member, ", ".join(_remarks(change))
    yield f"{change.kind:<8} {member.origin.entry} on {member.target.name}{f': {remarks}' if remarks else ''}"
    usage = "  ".join(map(" ".join, zip(_FIGURES, _figures(change, " -> "), strict=True)))
    yield from labelled(
        {
            "cause": "\n".join(map(str, change.causes)),
            "config": config_line(member, rows=False),
            "shapes": _shapes(change),
            "dropped": drop_reason(member),
            "files": _changed_files(change),
            "usage": usage if any(side and side.built for side in (change.old, change.new)) else "",
        }
    )


def _change_row(change: Change) -> Sequence[str]:
    member = change.member
    remarks = [f"**{remark}**" if remark != "same code" else remark for remark in _remarks(change)]
    where = f"{code(member.origin.entry)} on {code(member.target.name)}"
    causes = [f"{cause.kind}: {code(cause.detail)}" for cause in change.causes]
    if member.dropped:
        causes.append(f"dropped {code(drop_reason(member))}")
    return (
        "<br>".join([change.kind, *remarks]),
        f"{where}<br>{code(config_line(member, rows=False))}",
        "<br>".join(causes),
        code(_shapes(change)),
        *_figures(change, " → "),
    )
