"""Files of host code, such as torch.compile's graph caches. A set of them is one variant."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec("host", title="host code", entry_kinds=("files",))
