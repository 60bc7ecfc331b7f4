"""CUDA C++ for NVIDIA GPUs, with NVRTC from NVIDIA's wheels."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec("nvrtc", title="NVRTC", entry_kinds=("source",), backends=("cuda",), is_external=True)
