"""The loader's public face."""

from typing import TYPE_CHECKING, Any

from build_farm.model.errors import NoVariantError, did_you_mean
from build_farm.runtime.argument_classes import EntryOnDevice
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.kernel import Kernel
from build_farm.store.store import Location
from build_farm.store.trust import Keys

if TYPE_CHECKING:
    from build_farm.runtime.ops import Op
    from build_farm.runtime.prebuilt import PrebuiltKernel


class Release:
    """A release that is open for launching. Get one from `open_release`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._kernels: dict[object, Kernel | PrebuiltKernel] = {}
        self._entries: dict[tuple[int, str], EntryOnDevice] = {}
        self._ops: dict[str, Op] = {}
        self.name = catalog.root.name
        self.digest = catalog.digest
        self.targets = tuple(target.name for target in catalog.root.targets)
        self.entries = tuple(sorted({entry for shard in catalog.root.shards for entry in shard.entries}))

    def __repr__(self) -> str:
        return f"<Release {self.name} {self.digest}>"

    def kernel(self, entry: str, /, **config: Any) -> "Kernel | PrebuiltKernel":
        """The manifest entry's kernel, in the one config that has these constexprs and options.

        For an entry that has several kernels, write `ENTRY:FUNCTION`.
        """
        key = (entry, repr(config))
        if key not in self._kernels:
            self._check_name("entry", entry.partition(":")[0])
            self._kernels[key] = self._prebuilt(entry, config) or Kernel(self._catalog, entry, config, self._entries)
        return self._kernels[key]

    def _prebuilt(self, entry: str, config: dict[str, Any]) -> "PrebuiltKernel | None":
        if all(toolchain.name == "triton" for toolchain in self._catalog.root.toolchains):
            return None  # Such a release is spared the import.
        from build_farm.runtime.prebuilt import prebuilt_kernel

        return prebuilt_kernel(self._catalog, entry, config)

    def op(self, name: str) -> "Op":
        """One of the manifest's `ops`, to be called with tensors. Getting it needs no GPU."""
        if name not in self._ops:
            from build_farm.runtime.ops import Op

            self._check_name("op", name)
            self._ops[name] = Op(self._catalog, name)
        return self._ops[name]

    def _check_name(self, what: str, name: str) -> None:
        if name not in self.entries:
            hint = did_you_mean(name, self.entries, "check the name.")
            raise NoVariantError(f"{self._catalog} has no {what} `{name}`; {hint} {self._catalog.holds()}")

    def preload(self) -> int:
        """Load every code object for the current device now, and return how many there are."""
        return self._catalog.preload(self._catalog.context.device())


def open_release(ref: str, store: Location = None, *, trust: Keys = None) -> Release:
    """Open `NAME`, `NAME:TAG` or `sha256:…`. It needs no GPU, and reads only the release's root.

    `trust` names public keys, by default those of $BUILD_FARM_TRUSTED_KEYS, of which one must have signed it.
    """
    return Release(Catalog(ref, store, trust))
