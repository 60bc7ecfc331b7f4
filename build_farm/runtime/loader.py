"""The loader's public interface."""

from functools import cache, partial
from typing import TYPE_CHECKING, Any

from build_farm.model.abi import HostLaunch, RawLaunch
from build_farm.model.errors import LaunchError, NoVariantError, did_you_mean
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.classification import EntryOnDevice
from build_farm.runtime.kernel import Kernel
from build_farm.runtime.selection import launch_kind
from build_farm.store.store import Location
from build_farm.store.trust import Keys

if TYPE_CHECKING:
    from build_farm.runtime.ops.op import Op
    from build_farm.runtime.prebuilt import PrebuiltKernel


class Release:
    """A release that is open for launching. Get one from `open_release`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._kernels: dict[object, Kernel | PrebuiltKernel] = {}
        self._entry_on = cache(partial(EntryOnDevice, catalog))
        self._ops: dict[str, Op] = {}
        self.name = catalog.root.name
        self.digest = catalog.digest
        self.targets = tuple(target.name for target in catalog.root.targets)
        self.entries = catalog.entries

    def __repr__(self) -> str:
        return f"<Release {self.name} {self.digest}>"

    def kernel(self, entry: str, /, **config: Any) -> "Kernel | PrebuiltKernel":
        """Return a manifest entry's kernel, in the one config that has these constexprs and options.

        For an entry that has several kernels, write `ENTRY:FUNCTION`.
        """
        key = (entry, repr(config))
        if key not in self._kernels:
            self._check_name("entry", entry.partition(":")[0])
            self._kernels[key] = self._new_kernel(entry, config)
        return self._kernels[key]

    def _new_kernel(self, name: str, config: dict[str, Any]) -> "Kernel | PrebuiltKernel":
        """Choose the class of kernel by how the entry's variants are launched."""
        catalog, (entry, _, function) = self._catalog, name.partition(":")
        refs = [ref for ref in catalog.shards_for(catalog.context.device()) if entry in ref.entries]
        if refs and all(ref.host_code == "files" for ref in refs):
            raise LaunchError(f"`{name}` is host code, which only its library can load. Use `run` or `activate`.")
        refs = [ref for ref in refs if ref.host_code != "files"]
        kinds = (launch_kind(catalog.shard(ref)) for ref in [ref for ref in refs if ref.name == function] or refs)
        direct = next((kind for kind in kinds if kind is not HostLaunch), None)
        if direct is RawLaunch:
            from build_farm.runtime.prebuilt import PrebuiltKernel

            return PrebuiltKernel(catalog, name, config)
        if refs and direct is None:
            raise LaunchError(
                f"`{name}` has a host launcher, which only its compiler can run. Use `run` or `activate`."
            )
        return Kernel(catalog, config, lambda device: self._entry_on(device, name))

    def op(self, name: str) -> "Op":
        """Return one of the manifest's `ops`, to be called with tensors. This needs no GPU."""
        if name not in self._ops:
            from build_farm.runtime.ops.op import Op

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

    `trust` names public keys, by default those of $BUILD_FARM_TRUSTED_KEYS, one of which must have signed it.
    """
    return Release(Catalog(ref, store, trust))
