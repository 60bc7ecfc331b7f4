"""torch.compile's code generator. Triton compiles its kernels, so it has a server and no compiler."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec("inductor", title="Inductor", entry_kinds=(), packages=("torch._inductor",))
