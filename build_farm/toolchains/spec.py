"""The record that registers a toolchain. It is read at Python's start, so it imports next to nothing."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from build_farm.toolchains.base import Compiler, Installation


class ToolchainSpec:
    """Describes a toolchain without importing its compiler.

    Its folder holds the rest, imported on use: `installation.describe`, `compile.COMPILER`, and `serve`.
    """

    def __init__(
        self,
        name: str,
        *,
        title: str,
        entry_kinds: tuple[str, ...],
        backends: tuple[str, ...] = ("hip", "cuda"),
        is_external: bool = False,
        decorators: tuple[str, ...] = (),
        packages: tuple[str, ...] = (),
        label_counts: bool = False,
        has_fallbacks_in_calls: bool = False,
        generalizes: bool = False,
        env: Mapping[str, str] | None = None,
        reserved_env: Mapping[str, str] | None = None,
    ) -> None:
        # As a release stores it, and the name of its folder.
        self.name = name
        # As messages spell it.
        self.title = title
        # The kinds of manifest entry whose kernels may be this toolchain's.
        self.entry_kinds = entry_kinds
        # The vendors that it compiles for.
        self.backends = backends
        # Its compiler is not a Python package, so `installation.locate` must find it.
        self.is_external = is_external
        # How users mark its kernels, for messages.
        self.decorators = decorators
        # The installed packages that it compiles with. Serving starts when a program imports the first.
        self.packages = packages
        # Its version `1.0+local` differs from `1.0`, even with the same Python sources.
        self.label_counts = label_counts
        # Its launcher computes its own grid, so a traced launch can take another config than the host code chose.
        self.has_fallbacks_in_calls = has_fallbacks_in_calls
        # It compiles a variant that assumes less than any launch did, and can pass a constexpr at run time.
        self.generalizes = generalizes
        # What every build process has in its environment.
        self.env = env or {}
        # What a manifest's `env` may not change, each with the reason.
        self.reserved_env = reserved_env or {}

    def installation(self, env: Mapping[str, str]) -> Installation:
        """Identify the installed compiler, without importing it. `env` may swap in other tools."""
        installation: Installation = self._module("installation").describe(env)
        return installation

    def locate(self, env: Mapping[str, str]) -> list[str]:
        """The paths of an external compiler, found without running it. Raises NoCompilerError if there is none."""
        return self._module("installation").locate(env) if self.is_external else []

    def compiler(self) -> type[Compiler]:
        compiler: type[Compiler] = self._module("compile").COMPILER
        return compiler

    def server(self) -> Any:
        """The `serve` package, a `serving.server.Server`; None for a toolchain that has no JIT to replace."""
        return self._module("serve") if self.packages else None

    def _module(self, name: str) -> Any:
        return import_module(f"{__package__}.{self.name}.{name}")
