"""The contract between serving and a toolchain."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from build_farm.model.release import Shard, Variant
from build_farm.model.results import Finding
from build_farm.runtime.catalog import Catalog

if TYPE_CHECKING:
    from build_farm.serving.virtual_program import ProgramTracer


class Server(Protocol):
    """What each `toolchains/*/serve` package implements. Importing one must not import its compiler."""

    def install(self) -> None:
        """Hook the JIT, now or when the program imports it. A second call does nothing."""

    def emulate(self, tracer: "ProgramTracer") -> None:
        """In place of `install`: have the JIT launch nothing, and give the tracer each launch and its verdict."""

    def preload(self, catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
        """Load a variant that has a host launcher. Return False if this process could never launch it."""

    def preflight(self, catalog: Catalog, shards: Sequence[Shard]) -> Iterable[Finding]:
        """Compare the installed compiler and the kernels' sources with the release's. This imports users' modules."""


# By toolchain. One that has no JIT has no server.
Servers: TypeAlias = Mapping[str, Server | None]
