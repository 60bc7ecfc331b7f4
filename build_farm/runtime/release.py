"""The loader's public face."""

from typing import Any

from build_farm.model.errors import NoVariantError, did_you_mean
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.kernel import Kernel
from build_farm.runtime.prebuilt import PrebuiltKernel, prebuilt_kernel
from build_farm.store.store import Location
from build_farm.store.trust import Keys


class Release:
    """A release that is open for launching. Get one from `open_release`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._kernels: dict[object, Kernel | PrebuiltKernel] = {}
        self.name = catalog.root.name
        self.digest = catalog.digest
        self.targets = tuple(target.name for target in catalog.root.targets)
        self.entries = tuple(sorted({entry for shard in catalog.root.shards for entry in shard.entries}))

    def __repr__(self) -> str:
        return f"<Release {self.name} {self.digest}>"

    def kernel(self, entry: str, /, **config: Any) -> Kernel | PrebuiltKernel:
        """The manifest entry's kernel, in the one config that has these constexprs and options.

        For an entry that has several kernels, write `ENTRY:FUNCTION`.
        """
        key = (entry, repr(config))
        if key not in self._kernels:
            if entry.partition(":")[0] not in self.entries:
                hint = did_you_mean(entry, self.entries, "check the name.")
                raise NoVariantError(f"{self._catalog} has no entry `{entry}`; {hint} {self._catalog.holds()}")
            self._kernels[key] = prebuilt_kernel(self._catalog, entry, config) or Kernel(self._catalog, entry, config)
        return self._kernels[key]

    def preload(self) -> int:
        """Load every code object for the current device now, and return how many there are."""
        return self._catalog.preload(self._catalog.context.device())


def open_release(ref: str, store: Location = None, *, trust: Keys = None) -> Release:
    """Open `NAME`, `NAME:TAG` or `sha256:…`. It needs no GPU, and reads only the release's root.

    `trust` names public keys, by default those of $BUILD_FARM_TRUSTED_KEYS, of which one must have signed it.
    """
    return Release(Catalog(ref, store, trust))
