"""The functions that read, compare, export and report on releases."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from build_farm.analysis.diff import Diff, compare, violations
from build_farm.analysis.inspection import Inspection, select
from build_farm.elf.disassembly import disassemble
from build_farm.model.release import Contents
from build_farm.report.files import export_objects
from build_farm.report.files import report as report
from build_farm.store.store import Location, find_release
from build_farm.store.verification import verify as verify


def show(ref: str, *, store: Location = None) -> Contents:
    """Read a release, with the variants of the targets that the store holds."""
    return find_release(ref, store).contents()


def show_variant(ref: str, variant: str, *, store: Location = None, target: str | None = None) -> Inspection:
    """Describe and disassemble one code object, named by its entry, its variant's id, or a prefix of its digest."""
    release = find_release(ref, store)
    members = select(release.contents(), variant, target)
    built, name = members[0].built, members[0].target.name
    assert built is not None
    if built.host_code == "files":
        return Inspection(release.digest, tuple(members), "", "these files are host code")
    return Inspection(release.digest, tuple(members), *disassemble(release.blob(built.digest, name), name))


def export(ref: str, to: str | os.PathLike[str], *, store: Location = None) -> Contents:
    """Write each code object as a plain file, and then `launch.json`, which describes them."""
    release = find_release(ref, store)
    contents = release.contents()
    export_objects(contents, release.blob, Path(to))
    return contents


def diff(
    old: str,
    new: str,
    *,
    store: Location = None,
    old_store: Location = None,
    new_store: Location = None,
    fail_on_spills: bool = False,
    fail_on_lost_coverage: bool = False,
    fail_outside: Sequence[str] = (),
) -> Diff:
    """Compare two releases. A failed check is listed in `violations`; it raises no exception."""
    result = compare(show(old, store=old_store or store), show(new, store=new_store or store))
    only = [fail_outside] if isinstance(fail_outside, str) else fail_outside
    failed = violations(result, spills=fail_on_spills, coverage=fail_on_lost_coverage, only=only)
    return replace(result, violations=tuple(failed))
