"""HIP code built by clang itself, with no headers or device libraries."""

import subprocess

CLANG = "/usr/lib/llvm-22/bin/clang++"
PRELUDE = "#define __global__ __attribute__((global))\n"


def compile_hip(output, source, *flags, targets=("gfx942",)):
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_suffix(".hip").write_text(PRELUDE + source)
    architectures = [f"--offload-arch={target}" for target in targets]
    command = [CLANG, "-O2", "-nogpulib", "-nogpuinc", *architectures, *flags, output.with_suffix(".hip"), "-o", output]
    subprocess.run(command, check=True)
    return output
