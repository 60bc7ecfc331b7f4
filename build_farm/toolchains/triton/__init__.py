"""Triton and Gluon, 3.6 to 3.9. What differs between those releases is in `compat`."""

from build_farm.toolchains.spec import ToolchainSpec

SPEC = ToolchainSpec(
    "triton",
    title="Triton",
    entry_kinds=("kernel", "call", "recording", "op"),
    decorators=("@triton.jit", "@gluon.jit"),
    packages=("triton",),
    generalizes=True,
    env={"TRITON_DISABLE_LINE_INFO": "1"},
    reserved_env={
        "TRITON_DISABLE_LINE_INFO": "line info would put source paths into the code objects",
        "TRITON_INTERPRET": "the interpreter compiles nothing",
        "TRITON_OVERRIDE_ARCH": "`targets` chooses the architecture",
        "TRITON_KERNEL_OVERRIDE": "overridden IR is not part of a kernel's identity",
        "TRITON_INSTRUMENTATION_MODE": "instrumented kernels need Triton's own launcher",
    },
)
