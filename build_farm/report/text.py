"""Results as plain lines, for a terminal or a CI log."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from shlex import quote

from build_farm.analysis.coverage import stored_coverage
from build_farm.analysis.inspection import distinct_labels
from build_farm.analysis.pairing import Member, members_of
from build_farm.model import results
from build_farm.model.arguments import leaves, parse_type
from build_farm.model.encoding import hex_of
from build_farm.model.errors import Problem, listing
from build_farm.model.release import Contents, Ref, Tag, parse_ref
from build_farm.model.results import BuildResult, Plan, VariantResult
from build_farm.model.shapes import show_shapes
from build_farm.model.values import show_config
from build_farm.model.variants import Specialization
from build_farm.report.coverage import coverage_fields, coverage_lines

_VERBS = {
    "source": "is rejected by the front end",
    "compile": "does not compile",
    "crash": "crashes the compiler",
    "timeout": "timed out",
    "memory": "ran out of memory",
    "machine": "met a fault of the build machine",
    "resources": "does not fit",
}
GENERALITIES = {"common": "general, with the common assumptions", "layout": "general, aligned", "none": "general"}
_WARNINGS_SHOWN = 10


def as_text(text: str) -> str:
    """Escape text from a user or a compiler, so that it cannot control a terminal or start a CI workflow command."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
    return re.sub(r"(?m)^(\s*:):|(#)#(?=\[|vso\[)", lambda match: f"{match[1] or match[2]} {match[0][-1]}", text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_classes(specialization: Specialization) -> str:
    types = (parse_type(leaf) for _, leaf in leaves(specialization.arguments) if isinstance(leaf, str))
    return "+".join(sorted({type_.size for type_ in types if type_.size}))


def show_settings(settings: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def config_line(variant: results.PlannedVariant | Member, *, rows: bool = True) -> str:
    origin, sizes = variant.origin, size_classes(variant.specialization)
    source = f"  ({listing(origin.rows, 2, '; ')})" if rows and origin.rows else ""
    settings = f"  with {show_settings(knobs)}" if (knobs := variant.specialization.knobs) else ""
    dynamic = "".join(f"  ({name} dynamic)" for name in variant.specialization.dynamic(variant.kernel))
    kind = f"  ({GENERALITIES[origin.general]})" if origin.general else f"  ({sizes} tensors)" if sizes else ""
    return f"{show_config(origin.config) or '(no config)'}{dynamic}{kind}{settings}{source}"


def _warning_lines(warnings: Iterable[Problem]) -> Iterator[str]:
    return (str(Problem(item.at, f"warning: {item.cause}", item.remedy)) for item in warnings)


def plan_lines(plan: Plan) -> Iterator[str]:
    def label(member: Member) -> str:
        return config_line(member) + (f"  for {show_shapes(member.origin.shapes)}" if member.origin.covers else "")

    variants = plan.variants
    yield from _warning_lines(plan.warnings)
    labels = distinct_labels([Member(v.target, v.kernel, "", (), v.specialization, v.origin) for v in variants], label)
    rows = [(v.id, v.release, v.name, v.target.name, text) for v, text in zip(variants, labels, strict=True)]
    yield from table(("id", "release", "entry", "target", "config"), rows)
    yield ""
    for share in plan.shares:
        yield f"{share.name} on {share.target}, {share.kernel}: {counted(share.variants, 'variant')}"
        yield from (f"  {name}: {share.variants:,} with it, {left:,} without" for name, left in share.without.items())
        for name, left in share.could_be_dynamic.items():
            yield f"  try     `dynamic: [{name}]` in this entry, which leaves {left:,} of {share.variants:,} variants"
        yield from labelled(coverage_fields(share.coverage)) if share.coverage else ()
    yield from (f"{item.kernel} on {item.target} {item}" for item in plan.timed)
    by_target = Counter(variant.target.name for variant in variants)
    yield f"{counted(len(variants), 'variant')}: {', '.join(f'{n:,} on {t}' for t, n in by_target.items())}"
    if (left := sum(min([share.variants, *share.could_be_dynamic.values()]) for share in plan.shares)) < len(variants):
        yield f"With the `dynamic` lines above, {left:,} of {len(variants):,} variants would remain."
    seconds = plan.estimated_seconds
    is_measured = all(share.measured for share in plan.shares)
    basis = "judging by earlier builds on this machine" if is_measured else "assuming 1 s for a new kernel"
    duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
    yield f"A cold build takes about {duration} on {counted(plan.cores, 'core')}, {basis}."
    if forecast := plan.forecast:
        yield ""
        for name, digest in forecast.against.items():
            yield f"Against {forecast.store}, where {name} {f'is {digest}' if digest else 'has no release'}:"
        for count, entry, target, why in rebuild_rows(plan):
            yield f"  {count:,} of {entry} on {target}: {why}"
        yield f"{forecast_summary(plan)}."


def rebuild_rows(plan: Plan) -> list[tuple[int, str, str, str]]:
    """Group the variants that would compile by entry and reason: their count, entry, targets and reason."""
    causes = plan.forecast.causes if plan.forecast else {}
    targets: dict[tuple[str, str], list[str]] = {}
    for variant in (variant for variant in plan.variants if variant.id in causes):
        targets.setdefault((variant.name, "; ".join(map(str, causes[variant.id]))), []).append(variant.target.name)
    return [(len(names), entry, listing(names), why) for (entry, why), names in targets.items()]


def forecast_summary(plan: Plan) -> str:
    missing = sum(count for count, *_ in rebuild_rows(plan))
    return f"{counted(missing, 'variant')} to compile, {len(plan.variants) - missing:,} cached"


def build_lines(result: BuildResult) -> Iterator[str]:
    yield from _warning_lines(result.warnings)
    spills = spilling(result)
    yield from (f"{item.variant.at}  warning: {spill_line(item)}" for item in spills[:_WARNINGS_SHOWN])
    if len(spills) > _WARNINGS_SHOWN:
        yield f"warning: {len(spills) - _WARNINGS_SHOWN:,} more spill; `limits: {{spills: 0}}` makes each an error"
    groups: dict[tuple[str, str], list[VariantResult]] = {}
    for item in result.variants:
        if item.failure and item.dropped_by:
            variant = item.variant
            yield f"{variant.at}  dropped by `{item.dropped_by}`: {variant.name} on {variant.target.name}"
            yield from labelled({k: v for k, v in failure_fields(item).items() if k in ("config", "error", "instead")})
        elif item.failure:
            groups.setdefault((item.failure.kind, item.failure.cause), []).append(item)
    for (kind, cause), members in groups.items():
        yield from (f"== {counted(len(members), 'failure')}, {kind}: {cause}", *map(failure_text, members), "")
    yield build_summary(result)
    for name, digest in result.releases.items():
        refs = [text for text in result.moved if isinstance(ref := parse_ref(text), Ref) and ref.name == name]
        yield f"{', '.join(refs)} -> {digest}" if refs else f"a part of {name} is {digest}; no ref was moved"
    if groups:
        yield "No release was written. The variants that built are cached for the next run."


def build_summary(result: BuildResult) -> str:
    counts = Counter(variant.status for variant in result.variants) + Counter(cached=result.unlisted)
    summary = ", ".join(f"{counts[status]:,} {status}" for status in ("built", "cached", "failed"))
    summary += f", {counts['dropped']:,} dropped" if counts["dropped"] else ""
    return f"{counted(counts.total(), 'variant')}: {summary}"


def headline(result: VariantResult) -> str:
    assert result.failure is not None
    dropped = f", and is dropped by `{result.dropped_by}`" if result.dropped_by else ""
    is_call = (result.variant.origin.kind, result.failure.kind) == ("capture", "source")
    verb = "cannot be captured" if is_call else _VERBS[result.failure.kind]
    return f"{result.variant.name} on {result.variant.target.name} {verb}{dropped}"


def failure_text(result: VariantResult) -> str:
    return "\n".join([f"{result.variant.at}  {headline(result)}", *labelled(failure_fields(result))])


def failure_fields(result: VariantResult) -> dict[str, str]:
    variant, failure = result.variant, result.failure
    assert failure is not None
    return {
        "config": config_line(variant),
        "kernel": str(variant.kernel) if variant.origin.covers else "",
        "shapes": show_shapes(variant.origin.shapes),
        "error": failure.message,
        "instead": show_config(result.substitute.config) if result.substitute else "",
        "fits" if failure.kind == "resources" else "builds": ", ".join(result.builds_on),
        "try": failure.remedy,
        "log": failure.log,
        "IR": "\n".join(failure.ir),
        "rebuild": result.rebuild,
    }


def labelled(fields: Mapping[str, str]) -> Iterator[str]:
    """Indent each field's lines beside its label. Empty fields are left out."""
    for label, text in fields.items():
        for number, line in enumerate(text.splitlines()):
            yield f"  {'' if number else label:<8}{line}"


def spill_count(result: VariantResult) -> int:
    return result.built.resources.spills if result.built and not result.failure else 0


def spilling(result: BuildResult) -> list[VariantResult]:
    """List the variants that built but spill registers, the worst first."""
    return sorted(filter(spill_count, result.variants), key=spill_count, reverse=True)


def spill_line(result: VariantResult) -> str:
    variant, registers = result.variant, counted(spill_count(result), "register")
    return f"{variant.name} on {variant.target.name} spills {registers}  {config_line(variant)}"


def drop_reason(member: Member, subject: str = "") -> str:
    """Say which rule dropped a stored variant and what replaces it. Empty if it was not dropped."""
    if member.dropped is None:
        return ""
    substitute = member.dropped.substitute
    instead = f"; instead {show_config(substitute.chosen(member.kernel))}" if substitute else ""
    return f"by `{member.dropped.rule}` ({member.dropped.kind}){subject}{instead}"


def host_code_line(member: Member) -> str:
    """Say what the CPU runs or unpickles for a variant. Empty if nothing."""
    built = member.built
    if not (built and built.host_code):
        return ""
    names = listing((file.path for file in built.files), 4)
    what = f"{counted(len(built.files), 'file')}, {shown_size(built.size)}: {names}" if built.files else "launchers"
    return f"{member.origin.entry} on {member.target.name}: {what}"


def contents_lines(contents: Contents) -> Iterator[str]:
    root, held = contents.root, {shard.target for shard in contents.shards}
    yield f"release    {root.name}  {contents.digest}"
    yield f"toolchain  {', '.join(f'{toolchain.name} {toolchain.version}' for toolchain in root.toolchains)}"
    if root.libraries:
        yield f"libraries  {', '.join(map(' '.join, root.libraries.items()))}"
    yield f"targets    {', '.join(t.name if t.name in held else f'{t.name} (not in this store)' for t in root.targets)}"
    yield ""
    rows, dropped = [], []
    members = sorted(members_of(contents), key=lambda member: (member.origin.entry, member.target.name))
    for member, config in zip(members, distinct_labels(members, config_line), strict=True):
        entry, target = member.origin.entry, member.target.name
        if member.built:
            usage = member.built.resources
            figures = (f"{usage.lds_bytes:,}", str(usage.registers), str(usage.spills))
            rows.append((entry, target, hex_of(member.built.digest)[:12], *figures, config))
        else:
            dropped.append("dropped " + drop_reason(member, f": {entry} on {target}  {config}"))
    yield from table(("entry", "target", "object", "LDS", "registers", "spills", "config"), rows)
    yield from dropped
    if marked := list(dict.fromkeys(filter(None, map(host_code_line, members_of(contents))))):
        yield from ("", *(f"host code  {line}" for line in sorted(marked)))
    if by_kernel := stored_coverage(contents):
        yield from ("", *coverage_lines(by_kernel))


def verification_lines(verification: results.Verification) -> Iterator[str]:
    yield from verification.damage
    checked = f"{counted(verification.releases, 'release')} and {counted(verification.objects, 'code object')}"
    yield f"Checked {checked}: {counted(len(verification.damage), 'error') if verification.damage else 'all intact'}."


def preflight_lines(findings: Sequence[results.Finding], is_ready: bool) -> Iterator[str]:
    yield from table(("status", "subject", ""), [(item.status, item.subject, item.detail) for item in findings])
    counts = Counter(item.status for item in findings)
    if counts["mismatch"]:
        yield f"Not ready: {counts['mismatch']:,} of these do not match."
    else:
        yield "Ready." if is_ready else f"Not ready: {counts['unchecked']:,} of these could not be checked."


def doctor_lines(diagnoses: Sequence[results.Diagnosis]) -> Iterator[str]:
    width = max(len(item.subject) for item in diagnoses)
    for item in diagnoses:
        yield f"{item.subject:{width}}  {item.found}"
        if item.problem:
            yield f"{'':{width}}  problem: {item.problem}"
    problems = sum(bool(item.problem) for item in diagnoses)
    yield f"{counted(problems, 'problem')} found." if problems else "No problem found."


def reproduction_lines(reproduction: results.Reproduction) -> Iterator[str]:
    for name, digest in reproduction.releases.items():
        yield f"{name} is {digest}"
    if reproduction.not_compared:
        yield f"Not compared, since the store does not hold them: {', '.join(reproduction.not_compared)}"
    for item in (item for item in reproduction.variants if item.detail):
        yield f"{item.status}: {item.name} on {item.target}  [{item.id}]"
        fields = {"kernel": item.kernel, "config": show_config(item.config), "with": show_settings(item.settings)}
        yield from labelled(fields | {"why": item.detail, "stored": item.stored, "now": item.compiled or ""})
    counts = Counter(item.status for item in reproduction.variants)
    checked = counted(reproduction.total, "variant")
    if reproduction.seed is not None:
        checked = f"{len(reproduction.variants):,} of {checked}, drawn with --seed {reproduction.seed}"
    others = "".join(
        f", {counts[status]:,} {status}" for status in ("different", "failed", "missing") if counts[status]
    )
    yield f"{checked}: {counts['same']:,} the same{others}"


def starter_lines(starter: results.Starter) -> Iterator[str]:
    yield from (f"left as a comment: {name}: {why}" for name, why in starter.left_out.items())
    yield f"Wrote {starter.file} with {counted(len(starter.entries), 'kernel')}, and {starter.schema} for editors."
    if starter.entries:
        yield f"Check its types and constexprs, which are guesses, and run: build-farm build {quote(starter.file)}"
    else:
        yield "No guess compiles, so it does not build yet. Fix an entry and uncomment it."


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(len(row[column]) for row in (heading, *rows)) for column in range(len(heading))]
    for row in (heading, *rows):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def shown_size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return counted(count, "byte")


def transfer_lines(done: results.Transfer) -> Iterator[str]:
    moved = f"{counted(done.moved, 'code object')} moved ({shown_size(done.bytes)}), {done.reused:,} already there"
    yield f"{done.source} -> {done.destination}: {moved}, for {', '.join(done.targets)}"
    if done.lacking:
        yield f"{done.destination} does not hold this release for {', '.join(done.lacking)}"
    yield f"signed by {done.signed_by[:16]}" if done.signed_by else "no signature was checked or added"
    yield from move_lines(done.ref, done.release, done.counter) if done.ref else [f"{done.release}; no ref was moved"]


def wheel_lines(done: results.Wheels) -> Iterator[str]:
    for wheel in done.wheels:
        yield f"Wrote {wheel.file} ({shown_size(wheel.bytes)})"
    yield f"Once one is installed, `{done.name}` names {done.release}"


def move_lines(ref: str, release: str, counter: int | None) -> Iterator[str]:
    if counter:
        yield f"signed move {counter}"
    yield f"{ref} -> {release}"


def tag_lines(tags: Sequence[Tag]) -> Iterator[str]:
    width = max((len(tag.ref) for tag in tags), default=0)
    for tag in tags:
        earlier = f"  ({len(tag.history)} earlier)" if tag.history else ""
        yield f"{tag.ref:{width}}  {tag.release}{earlier}{f'  signed move {tag.counter}' if tag.counter else ''}"
    if not tags:
        yield "The store has no refs."


def collected_lines(done: results.Collected) -> Iterator[str]:
    verb = "Would remove" if done.dry_run else "Removed"
    yield from done.releases
    if done.claimed_since:
        since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(done.claimed_since))
        yield f"Files newer than {since} are kept for a running writer. If it was killed, delete its claims/keep-*."
    if done.repacked:
        yield f"{'Would repack' if done.dry_run else 'Repacked'} {counted(len(done.repacked), 'pack')}"
    what = f"{counted(len(done.releases), 'release')}, {counted(len(done.files), 'file')}, {shown_size(done.bytes)}"
    yield f"{verb} {what}; {counted(done.kept, 'release')} kept"
