"""Selects one code object of a release, and tells similar ones apart."""

from collections.abc import Callable, Sequence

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
        labels = distinct_labels(list(objects.values()), lambda m: f"{m.target.name}  {show_config(m.origin.config)}")
        choices = (f"{hex_of(digest)[:12]}  {label}" for digest, label in zip(objects, labels, strict=True))
        listed = listing(choices, 20, "\n  ")
        raise UsageError(f"`{word}` has {len(objects):,} code objects. Name one of them:\n  {listed}")
    return [member for member in matches if member.built]


def distinct_labels(members: Sequence[Member], label_of: Callable[[Member], str]) -> list[str]:
    """Label each member. Where an entry's members on a target get one label, add what tells them apart."""
    labels = list(map(label_of, members))
    alike: dict[tuple[str, str, str], dict[str, list[int]]] = {}
    for at, member in enumerate(members):
        by_kernel = alike.setdefault((member.origin.entry, member.target.name, labels[at]), {})
        by_kernel.setdefault(member.kernel.name, []).append(at)
    for by_kernel in alike.values():
        for kernel, group in by_kernel.items():
            if len(by_kernel) == len(group) == 1:
                continue
            shared = frozenset.intersection(*(members[at].cells for at in group))
            for at in group:
                words = [kernel] if len(by_kernel) > 1 else []
                words += map("=".join, sorted(members[at].cells - shared))
                labels[at] += f"  [{' '.join(words)}]" if words else ""
    return labels


def _ids(release: str, member: Member) -> list[str]:
    """List a variant's possible ids. Format 1 did not store the entry's kind, on which the id depends."""
    kinds = [member.origin.kind] if member.origin.kind else ["kernel", "call"]
    origins = (replace(member.origin, kind=kind) for kind in kinds)
    return [variant_id(release, member.target.name, member.kernel, member.specialization, origin) for origin in origins]
