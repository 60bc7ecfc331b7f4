"""Selects one code object of a release."""

from msgspec import Struct
from msgspec.structs import replace

from build_farm.analysis.pairing import Member, members_of
from build_farm.model.encoding import hex_of
from build_farm.model.errors import UsageError, did_you_mean, listing
from build_farm.model.release import Contents
from build_farm.model.results import variant_id
from build_farm.model.targets import target_name
from build_farm.model.values import show_config

_SHORTEST_PREFIX = 6


class Inspection(Struct, frozen=True):
    release: str
    # Several variants may have compiled to the same code object.
    members: tuple[Member, ...]
    assembly: str
    # Why there is no assembly.
    no_assembly: str


def select(contents: Contents, word: str, target: str | None) -> list[Member]:
    """Find the variants of the code object that `word` names: an entry, an id from `plan`, or a digest prefix."""
    members = list(members_of(contents))
    if target is not None:
        held = {member.target.name for member in members}
        if target_name(target) not in held:
            raise UsageError(f"--target {target}: this store holds the release for {listing(sorted(held))}.")
        members = [member for member in members if member.target.name == target_name(target)]
    prefix = hex_of(word) if len(hex_of(word)) >= _SHORTEST_PREFIX else "-"
    matches = (
        [member for member in members if member.origin.entry == word]
        or [member for member in members if member.built and hex_of(member.built.digest).startswith(prefix)]
        or [member for member in members if word in _ids(contents.root.name, member)]
    )
    if not matches:
        remedy = did_you_mean(word, {m.origin.entry for m in members}, "`show` with no VARIANT lists the objects.")
        raise UsageError(f"entry, variant id or code object `{word}` not found in {contents.root.name}; {remedy}")
    objects = {member.built.digest: member for member in matches if member.built}
    if not objects:
        raise UsageError(f"`{word}` failed and was dropped, so it has no code object. `show` with no VARIANT says why.")
    if len(objects) > 1:
        choices = (f"{hex_of(key)[:12]}  {m.target.name}  {show_config(m.origin.config)}" for key, m in objects.items())
        listed = listing(choices, 20, "\n  ")
        raise UsageError(f"`{word}` has {len(objects):,} code objects. Name one of them:\n  {listed}")
    return [member for member in matches if member.built]


def _ids(release: str, member: Member) -> list[str]:
    """List a variant's possible ids. Format 1 did not store the entry's kind, on which the id depends."""
    kinds = [member.origin.kind] if member.origin.kind else ["kernel", "call"]
    origins = (replace(member.origin, kind=kind) for kind in kinds)
    return [variant_id(release, member.target.name, member.kernel, member.specialization, origin) for origin in origins]
