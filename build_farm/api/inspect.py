"""Looking into a store."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from build_farm.analysis.diff import Diff, compare, violations
from build_farm.analysis.inspection import Inspection, select
from build_farm.elf.disassembly import NoAssemblyError, disassemble
from build_farm.model.encoding import hex_of
from build_farm.model.errors import UsageError
from build_farm.model.results import Contents, Verification
from build_farm.report.json_output import contents_document
from build_farm.store import verification
from build_farm.store.releases import StoredRelease
from build_farm.store.store import Location, open_store


def show(ref: str, *, store: Location = None) -> Contents:
    return _contents(open_store(store).release(ref))


def show_variant(ref: str, variant: str, *, store: Location = None, target: str | None = None) -> Inspection:
    """One code object, named by its entry, its variant's id, or the start of its digest."""
    release = open_store(store).release(ref)
    members = select(_contents(release), variant, target)
    built, name = members[0].built, members[0].target.name
    assert built is not None
    try:
        return Inspection(release.digest, tuple(members), disassemble(release.blob(built.digest, name), name), "")
    except NoAssemblyError as error:
        return Inspection(release.digest, tuple(members), "", str(error))


def verify(ref: str | None = None, *, store: Location = None) -> Verification:
    """Check one release, or the whole store. What is damaged is listed in the result."""
    return verification.verify(open_store(store), ref)


def export(ref: str, to: str | os.PathLike[str], *, store: Location = None) -> Contents:
    """Write each code object as a plain file, and then `launch.json`, which describes them."""
    release = open_store(store).release(ref)
    contents, folder = _contents(release), Path(to)
    document = contents_document(contents)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for variant in document["variants"]:
            suffix = "hsaco" if variant["target"].startswith("gfx") else "cubin"
            code = release.blob(variant["digest"], variant["target"])
            variant["file"] = f"{hex_of(variant['digest'])}.{suffix}"
            _write(folder / variant["file"], code)
        _write(folder / "launch.json", msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    except OSError as error:
        raise UsageError(f"cannot export to {folder}: {error.strerror}. Name a folder that can be written.") from None
    return contents


def _contents(release: StoredRelease) -> Contents:
    return Contents(release.digest, release.root, tuple(map(release.shard, release.held())))


def _write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
    """What differs between two releases. A check that fails is a line of `violations`, not an exception."""
    result = compare(show(old, store=old_store or store), show(new, store=new_store or store))
    only = [fail_outside] if isinstance(fail_outside, str) else fail_outside
    failed = violations(result, spills=fail_on_spills, coverage=fail_on_lost_coverage, only=only)
    return replace(result, violations=tuple(failed))
