"""A manifest entry's variants for one device, found once however many of its configs are asked for."""

from collections.abc import Mapping
from typing import Any

from build_farm.model.errors import AmbiguousVariantError, LaunchError, NoVariantError, WrongDeviceError, listing
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.selection import Candidate, by_config, candidates_in


class EntryOnDevice:
    def __init__(self, catalog: Catalog, device: int, name: str) -> None:
        """`name` is `ENTRY` or `ENTRY:FUNCTION`."""
        refs = catalog.shards_for(device)
        self.target = refs[0].target
        self.what = f"`{name}` on {self.target}"
        name, _, function = name.partition(":")
        shards = (catalog.shard(ref) for ref in refs if name in ref.entries)
        everything = [candidate for shard in shards for candidate in candidates_in(shard, name)]
        if not everything:
            elsewhere = listing(ref.target for ref in catalog.root.shards if name in ref.entries)
            raise WrongDeviceError(
                f"GPU {device} is a {self.target}, and {catalog} holds `{name}` only for {elsewhere}."
            )
        self._candidates = [candidate for candidate in everything if function in ("", candidate.kernel.name)]
        if len({candidate.kernel.source for candidate in self._candidates}) != 1:
            functions = listing(sorted(f"{name}:{candidate.kernel.name}" for candidate in everything))
            if not self._candidates:
                raise NoVariantError(f"there is no {self.what}. The release holds {functions}.")
            raise AmbiguousVariantError(f"{self.what} has several kernels. Name one of {functions}.")
        self._constexprs = {p.name: at for at, p in enumerate(self._candidates[0].kernel.parameters) if p.constexpr}

    def with_config(self, config: Mapping[str, Any]) -> list[Candidate]:
        """What `by_config` chooses among all. It is slow, so those whose integer constexprs differ are set aside."""
        near = self._candidates
        for name, given in config.items():
            if type(given) is int and (at := self._constexprs.get(name)) is not None:
                near = [it for it in near if getattr(it.asked.arguments[at], "value", None) == given]
        try:
            return by_config(near or self._candidates, config, self.what)
        except LaunchError:
            # Asked of all, the message lists all that the release holds.
            near = self._candidates
        return by_config(near, config, self.what)
