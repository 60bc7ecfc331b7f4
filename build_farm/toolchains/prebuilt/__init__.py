"""Code objects that exist already, such as hand-written assembly kernels."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec("prebuilt", title="prebuilt objects", entry_kinds=("objects",))
