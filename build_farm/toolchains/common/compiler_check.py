"""Whether the compiler that a program has imported is the one that built a release."""

from typing import TYPE_CHECKING, NamedTuple

from build_farm.model.errors import StaleKernelError
from build_farm.model.release import Root
from build_farm.runtime.catalog import Catalog
from build_farm.serving import misses
from build_farm.toolchains.common.packages import has_sources_of, shared_folder
from build_farm.toolchains.spec import ToolchainSpec

if TYPE_CHECKING:
    from build_farm.model.results import Finding


class CompilerCheck(NamedTuple):
    spec: ToolchainSpec
    # As the imported package reports it.
    version: str

    def difference(self, root: Root) -> str | None:
        """Say what this compiler is, if it did not build the release."""
        built = next(toolchain for toolchain in root.toolchains if toolchain.name == self.spec.name)
        # Two releases may differ in their native code alone, so the number counts beside the sources.
        ours, theirs = (it if self.spec.label_counts else it.partition("+")[0] for it in (self.version, built.version))
        if ours != theirs:
            return self.version
        return None if has_sources_of(built, root.format) else f"{self.version} with other Python sources"

    def error(self, what: str, catalog: Catalog) -> StaleKernelError:
        installed = self.difference(catalog.root) or self.version
        if conflict := shared_folder(self.spec.name):
            installed += f" ({conflict[0]})"
        return misses.stale_compiler(what, catalog, self.spec.title, catalog.built_with(self.spec.name), installed)

    def finding(self, catalog: Catalog) -> "Finding":
        from build_farm.model.results import Finding  # A served program does not need it.

        other, built = self.difference(catalog.root), catalog.built_with(self.spec.name)
        detail = f"this is {other}; the release was built with {built}" if other else self.version
        if conflict := shared_folder(self.spec.name):
            detail += "; {}: {}".format(*conflict)
        return Finding(self.spec.title, "mismatch" if other else "ok", detail)
