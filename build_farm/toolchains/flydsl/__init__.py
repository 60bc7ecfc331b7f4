"""FlyDSL. A variant is identified by the IR that FlyDSL's own front end makes of it."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec(
    "flydsl",
    title="FlyDSL",
    entry_kinds=("kernel", "call", "recording", "op"),
    decorators=("@flyc.jit",),
    # It links with Triton's linker and bitcode.
    packages=("flydsl", "triton"),
    # The whole version is part of a program's digest.
    label_counts=True,
    has_fallbacks_in_calls=True,
    reserved_env={
        "FLYDSL_GPU_ARCH": "`targets` chooses the architecture",
        "FLYDSL_DEBUG_ENABLE_DEBUG_INFO": "debug info would put source paths into the code objects",
        "FLYDSL_COMPILE_LLVM_DIR": "another LLVM is not part of a kernel's identity",
    },
)
