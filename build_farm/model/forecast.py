"""What a build into a store would compile, and why."""

from collections.abc import Collection, Sequence

from build_farm.model.causes import cause_of_presence, causes_of_change
from build_farm.model.pairing import Member, Pairing, by_entry, members_of
from build_farm.model.results import Cause, Contents

_NOT_CACHED = Cause("cache", "the release has it, but the build cache has no result from this install's compiler")


def why_compiled(
    release: Contents | None, planned: Sequence[Member], missing: Collection[Member]
) -> dict[Member, tuple[Cause, ...]]:
    """For each of `missing`, the inputs in which it differs from what stands in its place in the release."""
    if release is None:
        return dict.fromkeys(missing, (Cause("entry", "the store has no release to compare it with"),))
    absent = {shard.target for shard in release.root.shards} - {shard.target for shard in release.shards}
    entries = {entry for shard in release.root.shards for entry in shard.entries}
    found: dict[Member, tuple[Cause, ...]] = {}
    for (_, target), (olds, news) in by_entry(list(members_of(release)), planned).items():
        for pair in Pairing(olds, news).pairs() if any(member in missing for member in news) else ():
            if pair.new is None or pair.new not in missing or (pair.new in found and not pair.same):
                continue
            if target in absent:
                found[pair.new] = (Cause("cache", f"the store holds nothing of the release for {target}"),)
            elif pair.old is None:
                found[pair.new] = (cause_of_presence(pair.new, olds, entries, "added"),)
            else:
                found[pair.new] = tuple(causes_of_change(pair)) or (_NOT_CACHED,)
    return found
