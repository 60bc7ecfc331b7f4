"""A stored release as this machine's GPUs see it. Shards and code objects are read when first needed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from build_farm.model.abi import DirectLaunch, HostLaunch, Launch, RawLaunch, TypedLaunch
from build_farm.model.errors import DamagedStoreError, KnownFailureError, NoDeviceError, WrongDeviceError, listing
from build_farm.model.release import Dropped, Shard, ShardRef, Variant
from build_farm.model.targets import target_name
from build_farm.model.targets.modes import contradiction, modes_in, modes_needed
from build_farm.model.variants import Built
from build_farm.runtime.devices import Context
from build_farm.runtime.launcher import Launcher
from build_farm.runtime.locks import ForkSafeLock
from build_farm.store.store import Location, find_release
from build_farm.store.trust import Keys

if TYPE_CHECKING:
    from build_farm.runtime.raw_launcher import RawLauncher

_Kind = TypeVar("_Kind", bound=Launch)
# Loads a variant that has a host launcher on a device, and returns whether it could.
HostLoader = Callable[["Catalog", Shard, Variant, int], bool]


def launch_of(variant: Variant, kind: type[_Kind]) -> _Kind:
    """Return a variant's launch, which must be of the same kind as the rest of its kernel's."""
    if not isinstance(launch := variant.built.launch, kind):
        raise DamagedStoreError(f"`{launch.symbol}` has the wrong kind of launch. Build the release again.")
    return launch


class Catalog:
    def __init__(self, ref: str, store: Location, trust: Keys = None) -> None:
        self._stored = find_release(ref, store, trust)
        self.root = self._stored.root
        self._stored.hold()
        self.location = self._stored.store.address
        self.digest = self._stored.digest
        # The trusted key that signed it, if any.
        self.signed_by = self._stored.signed_by
        self._shards: dict[str, Shard] = {}
        self._functions: dict[tuple[int, str, str], int] = {}
        self._loading = ForkSafeLock()

    def __str__(self) -> str:
        return f"the release `{self.root.name}`"

    @cached_property
    def entries(self) -> tuple[str, ...]:
        return tuple(sorted({entry for shard in self.root.shards for entry in shard.entries}))

    def holds(self) -> str:
        return f"It holds {listing(self.entries)} for {listing(target.name for target in self.root.targets)}."

    @cached_property
    def context(self) -> Context:
        try:
            return Context({target.backend for target in self.root.targets})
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
        launch = launch_of(variant, TypedLaunch)
        function = self.function(variant.built, launch, target, device)
        return Launcher(self.context.driver, device, function, variant.specialization.arguments, launch)

    def raw_launcher(self, shard: Shard, variant: Variant, device: int, what: str) -> "RawLauncher":
        from build_farm.runtime.raw_launcher import RawLauncher

        launch = launch_of(variant, RawLaunch)
        function = self.function(variant.built, launch, shard.target, device)
        names = [parameter.name for parameter in shard.kernel.parameters if not parameter.constexpr]
        return RawLauncher(self.context.driver, device, function, launch, names, what)

    def preload(
        self,
        device: int,
        load_host: HostLoader | None = None,
        around: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> int:
        """Load the code objects for `device`, which must be current, and return how many were loaded.

        `around` takes a kernel's name, and encloses the loading of its variants.
        """
        loaded = set()
        for shard in map(self.shard, self.shards_for(device)):
            with around(str(shard.kernel)):
                for variant in shard.variants:
                    if isinstance(launch := variant.built.launch, DirectLaunch):
                        self.function(variant.built, launch, shard.target, device)
                    elif not (isinstance(launch, HostLaunch) and load_host and load_host(self, shard, variant, device)):
                        continue
                    loaded.add(variant.built.digest)
        return len(loaded)

    def built_with(self, toolchain: str) -> str | None:
        return next((item.version for item in self.root.toolchains if item.name == toolchain), None)

    def known_failure(self, what: str, dropped: Dropped | None) -> KnownFailureError:
        assert dropped is not None
        message = self._stored.messages().get(dropped.id, "its message is not in this store")
        return KnownFailureError(f"{what} failed when {self} was built ({dropped.kind}): {message}")

    def code(self, built: Built, target: str) -> bytes:
        return self.blob(built.digest, target)

    def blob(self, digest: str, target: str) -> bytes:
        return self._stored.blob(digest, target)

    def function(self, built: Built, launch: DirectLaunch, target: str, device: int) -> int:
        key = (device, built.digest, launch.symbol)
        with self._loading:
            if key not in self._functions:
                code = self.code(built, target)
                if isinstance(launch, RawLaunch):
                    self._check_modes(code, launch.symbol, device)
                self._functions[key] = self.context.driver.load(code, launch, device)
            return self._functions[key]

    def has_loaded(self, built: Built, device: int) -> bool:
        return (device, built.digest, built.launch.symbol) in self._functions

    def _check_modes(self, code: bytes, symbol: str, device: int) -> None:
        needed = modes_needed(code)
        if needed and (pair := contradiction(needed, modes_in(self.context.driver.architecture(device)))):
            raise WrongDeviceError(
                f"`{symbol}` in {self} needs {pair[0]}, and GPU {device} runs with {pair[1]}. "
                "Ship an object that is built for this mode, or for any."
            )
