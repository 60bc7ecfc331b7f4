"""HIP C++ for AMD GPUs, with ROCm's clang or any other."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec("clang", title="clang", entry_kinds=("source",), backends=("hip",), is_external=True)
