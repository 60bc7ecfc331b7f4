"""A stored release as this machine's GPUs see it. Shards and code objects are read when first needed."""

from collections.abc import Callable
from functools import cached_property

from build_farm.model.abi import DirectLaunch, TypedLaunch
from build_farm.model.errors import KnownFailureError, NoDeviceError, WrongDeviceError, listing
from build_farm.model.release import Dropped, Shard, ShardRef, Variant
from build_farm.model.targets import target_name
from build_farm.model.variants import Built
from build_farm.runtime.devices import Context
from build_farm.runtime.drivers.libraries import find_driver
from build_farm.runtime.launcher import Launcher
from build_farm.runtime.locks import ForkSafeLock
from build_farm.store.store import Location, open_store
from build_farm.store.trust import Keys


class Catalog:
    def __init__(self, ref: str, store: Location, trust: Keys = None) -> None:
        self._stored = open_store(store, trust).release(ref)
        self.root = self._stored.root
        self._stored.hold()
        self.location = self._stored.storage.address
        self.digest = self._stored.digest
        self._shards: dict[str, Shard] = {}
        self._functions: dict[tuple[int, str, str], int] = {}
        self._loading = ForkSafeLock()

    def __str__(self) -> str:
        return f"the release `{self.root.name}`"

    def holds(self) -> str:
        entries = sorted({entry for shard in self.root.shards for entry in shard.entries})
        return f"It holds {listing(entries)} for {listing(target.name for target in self.root.targets)}."

    @cached_property
    def context(self) -> Context:
        try:
            return Context(find_driver({target.backend for target in self.root.targets}))
        except NoDeviceError as error:
            raise NoDeviceError(f"{self} cannot be launched: {error} {self.holds()}") from None

    def shards_for(self, device: int) -> list[ShardRef]:
        target = target_name(self.context.driver.architecture(device))
        if target not in (item.name for item in self.root.targets):
            raise WrongDeviceError(
                f"GPU {device} is a {target}, for which {self} was not built. {self.holds()} "
                f"Add {target} to the manifest's targets."
            )
        if target not in self._stored.layout:
            raise WrongDeviceError(
                f"GPU {device} is a {target}, and the store {self._stored.location} has {self} only for "
                f"{listing(self._stored.layout)}."
            )
        return [shard for shard in self.root.shards if shard.target == target]

    def held(self) -> list[ShardRef]:
        return self._stored.held()

    def shard(self, ref: ShardRef) -> Shard:
        if ref.digest not in self._shards:
            self._shards[ref.digest] = self._stored.shard(ref)
        return self._shards[ref.digest]

    def launcher(self, variant: Variant, target: str, device: int) -> Launcher:
        assert isinstance(variant.built.launch, TypedLaunch)
        function = self.function(variant.built, target, device)
        return Launcher(self.context.driver, device, function, variant.specialization.arguments, variant.built.launch)

    def preload(self, device: int, preload_launcher: "PreloadLauncher | None" = None) -> int:
        """Load every code object for `device`, which is current, and return how many there are.

        One that has its own launcher is loaded by that, which only its toolchain can start.
        """
        loaded = set()
        for shard in map(self.shard, self.shards_for(device)):
            for variant in shard.variants:
                built = variant.built
                if isinstance(built.launch, DirectLaunch):
                    self.function(built, shard.target, device)
                elif not (preload_launcher and preload_launcher(self, shard, variant, device)):
                    continue
                loaded.add(built.digest)
        return len(loaded)

    def built_with(self, toolchain: str) -> str | None:
        return next((item.version for item in self.root.toolchains if item.name == toolchain), None)

    def known_failure(self, what: str, dropped: Dropped | None) -> KnownFailureError:
        assert dropped is not None
        return KnownFailureError(f"{what} {self.why_dropped(dropped)}")

    def why_dropped(self, dropped: Dropped) -> str:
        said = self._stored.messages().get(dropped.id, "its message is not in this store")
        return f"failed when {self} was built ({dropped.kind}): {said}"

    def code(self, built: Built, target: str) -> bytes:
        return self._stored.blob(built.digest, target)

    def function(self, built: Built, target: str, device: int) -> int:
        assert isinstance(built.launch, DirectLaunch)
        key = (device, built.digest, built.launch.symbol)
        with self._loading:
            if key not in self._functions:
                self._functions[key] = self.context.driver.load(self.code(built, target), built.launch, device)
            return self._functions[key]


# Takes a variant and a device, and says whether it has loaded the one on the other.
PreloadLauncher = Callable[[Catalog, Shard, Variant, int], bool]
