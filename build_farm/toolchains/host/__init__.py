"""Files of host code, which a recording names or a library's JIT builds. A set of them is one variant."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec("host", title="host code", entry_kinds=("files", "capture"))
