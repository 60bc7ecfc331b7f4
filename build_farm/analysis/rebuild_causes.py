"""Finds the inputs that differ between an old variant and its replacement."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from build_farm.analysis.pairing import Member, Pair, Pairing, by_entry, members_of, missing_targets
from build_farm.model.abi import RawLaunch
from build_farm.model.errors import listing
from build_farm.model.release import Contents
from build_farm.model.results import Cause
from build_farm.model.shapes import show_shapes
from build_farm.model.values import show_config, show_value
from build_farm.model.variants import Toolchain


def why_changed(pair: Pair) -> Iterator[Cause]:
    """Yield each input that differs between the two variants of a pair."""
    old, new = pair.old, pair.new
    assert old is not None and new is not None
    before, after = old.specialization, new.specialization
    if source_changed(old, new) and new.origin.kind == "files":
        yield Cause("source", f"the files of `{new.origin.entry}`")
    elif source_changed(old, new) and new.origin.kind == "capture":
        yield Cause("config", f"the arguments or the patterns of `{new.origin.entry}`")
    elif source_changed(old, new):
        reads = "" if _is_object(new) else ", or a helper or constant that it reads"
        yield Cause("source", f"{new.kernel}{reads}")
    elif pair.same and before.knobs == after.knobs:
        if before.program != after.program:
            yield other_ir(new)
        elif before.key != after.key and old.identity == new.identity:
            yield Cause("source", f"a function or file that the config of {new.kernel} names")
    if before.knobs != after.knobs:
        yield Cause("settings", _differences(_with_unset(old, new), _with_unset(new, old)))
    if edit := _differences(_with_defaults(old, new), _with_defaults(new, old)):
        rows = [row for row in new.origin.rows if row in old.origin.rows] or new.origin.rows or old.origin.rows
        yield Cause("table row", f"{edit}  ({listing(rows, 2, '; ')})") if rows else Cause("config", edit)
    if edit := _differences(old.signature, new.signature):
        yield Cause("signature", edit)
    if old.environment != new.environment:
        yield Cause("env", "the manifest's `env`")
    if old.toolchains != new.toolchains:
        yield Cause("toolchain", toolchain_change(old.toolchains, new.toolchains))


def source_changed(old: Member, new: Member) -> bool:
    """Whether the source is known to differ. Two versions of identity give one source two digests."""
    return old.kernel.source != new.kernel.source and (old.identity == new.identity or _is_object(new))


def _is_object(member: Member) -> bool:
    # A release of format 1 has no entry kinds, and a planned variant has no launch.
    return member.origin.kind == "objects" or bool(member.built and isinstance(member.built.launch, RawLaunch))


def other_ir(member: Member) -> Cause:
    if member.origin.kind == "capture":
        return Cause("source", f"a source, a flag or a compiler that {member.kernel} builds with")
    return Cause("source", f"the IR of {member.kernel}: a helper or a value that it reads changed")


def why_shapes_changed(pair: Pair) -> Cause:
    assert pair.old is not None and pair.new is not None
    moves = (("now also serves", pair.gained), ("no longer serves", pair.lost))
    detail = "; ".join(f"{words} {show_shapes(shapes)}" for words, shapes in moves if shapes)
    return Cause("table row" if pair.old.origin.rows or pair.new.origin.rows else "shapes", detail)


def why_added_or_removed(member: Member, others: Sequence[Member], entries: set[str], verb: str) -> Cause:
    """Explain an added or removed variant. The other release has `entries`, and `others` for its entry and target."""
    origin = member.origin
    if origin.entry not in entries:
        return Cause("entry", f"`{origin.entry}` was {verb}")
    if not others:
        return Cause("target", f"{member.target.name} was {verb}")
    alike = [other.specialization.knobs for other in others if other.call_cells == member.call_cells]
    if alike and member.specialization.knobs not in alike:
        return Cause(
            "settings", f"a variant with {show_config(member.specialization.knobs) or 'the defaults'} was {verb}"
        )
    if origin.rows:
        return Cause("table row", listing(origin.rows, 2, "; "))
    if all(other.kernel.name != member.kernel.name for other in others):
        return Cause("source", f"the kernel {member.kernel} was {verb}")
    if origin.covers:
        return Cause("shapes", "the host function launches it in only one of the releases")
    if all(other.signature != member.signature for other in others):
        return Cause("signature", f"a signature was {verb}")
    return Cause("config", f"a {'fallback' if origin.fallback else 'config'} was {verb}")


def toolchain_change(old: Sequence[Toolchain], new: Sequence[Toolchain]) -> str:
    before, after = (", ".join(f"{item.name} {item.version}" for item in side) or "none" for side in (old, new))
    return f"{before} -> {after}" if before != after else f"{after}, with different Python sources"


def _with_defaults(member: Member, other: Member) -> dict[str, str]:
    options = member.kernel.options
    return {name: show_value(options[name]) for name in other.settings if name in options} | member.settings


def _with_unset(member: Member, other: Member) -> dict[str, str]:
    unset = "(not stored)" if member.format == 1 else "(default)"
    return dict.fromkeys(other.specialization.knobs, unset) | member.specialization.knobs


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    names = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return ", ".join(f"{name} {old.get(name, '(none)')} -> {new.get(name, '(none)')}" for name in sorted(names))


_NOT_CACHED = Cause("cache", "the release has it, but the build cache has no result from this install's compiler")
_OTHER_IDENTITY = Cause("cache", "another version of build-farm built the release, so the sources cannot be compared")


def why_compiled(
    release: Contents | None, planned: Sequence[Member], missing: Collection[Member]
) -> dict[Member, tuple[Cause, ...]]:
    """Explain each `missing` variant by the inputs in which it differs from the one that it replaces in the release."""
    if release is None:
        return dict.fromkeys(missing, (Cause("entry", "the store has no release to compare it with"),))
    absent = missing_targets(release)
    entries = {entry for shard in release.root.shards for entry in shard.entries}
    causes: dict[Member, tuple[Cause, ...]] = {}
    for (_, target), (olds, news) in by_entry(members_of(release), planned):
        for pair in Pairing(olds, news).pairs() if any(member in missing for member in news) else ():
            if pair.new is None or pair.new not in missing or (pair.new in causes and not pair.same):
                continue
            if target in absent:
                causes[pair.new] = (Cause("cache", f"the store does not hold the release for {target}"),)
            elif pair.old is None:
                causes[pair.new] = (why_added_or_removed(pair.new, olds, entries, "added"),)
            else:
                unknown = _NOT_CACHED if pair.old.identity == pair.new.identity else _OTHER_IDENTITY
                causes[pair.new] = tuple(why_changed(pair)) or (unknown,)
    return causes
