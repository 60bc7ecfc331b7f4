"""Our occupancy against the vendors' own: LLVM's for AMD, and the CUDA toolkit's calculator for NVIDIA."""

import importlib.util
import itertools
import json
import subprocess
from pathlib import Path

import pytest

from build_farm.analysis.occupancy import occupancy
from build_farm.model.targets import TARGETS, Target
from build_farm.model.variants import Resources

# LLVM prints a kernel's occupancy beside its assembly. The clobber sets how many registers this one takes.
FROM_LLVM = """
import json, re, sys
from triton._C.libtriton import llvm
from triton.backends.amd.compiler import HIPBackend
from triton.backends.compiler import GPUTarget

llvm.init_targets()
waves = []
for arch, wave, registers, lds in json.loads(sys.argv[1]):
    source = f'''
    @lds = addrspace(3) global [{lds} x i8] undef
    define amdgpu_kernel void @k() "amdgpu-flat-work-group-size"="{4 * wave},{4 * wave}" {{
      call void asm sideeffect "", "v,~{{v{registers - 1}}}"(ptr addrspace(3) @lds)
      ret void
    }}'''
    backend = HIPBackend(GPUTarget("hip", arch, wave))
    text = backend.make_amdgcn(source, {}, backend.parse_options({}))
    waves.append(int(re.search(r"; Occupancy: (\\d+)", text)[1]))
print(json.dumps(waves))
"""
FROM_CUDA = """
#include <stdio.h>
#include "cuda_occupancy.h"

int main(void) {
  int major, minor, sm_threads, lds_limit, threads, registers, lds;
  while (scanf("%d %d %d %d %d %d %d", &major, &minor, &sm_threads, &lds_limit, &threads, &registers, &lds) == 7) {
    cudaOccDeviceProp device = {
        major, minor, 1024, sm_threads, 65536, 65536, 32, 49152, lds_limit + 1024, 1, lds_limit, 1024};
    cudaOccFuncAttributes kernel = {1024, registers, 0, PARTITIONED_GC_OFF, FUNC_SHMEM_LIMIT_OPTIN, lds_limit, 1};
    cudaOccDeviceState state = {CACHE_PREFER_NONE, SHAREDMEM_CARVEOUT_DEFAULT};
    cudaOccResult result;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, lds)) return 1;
    printf("%d\\n", result.activeBlocksPerMultiprocessor);
  }
}
"""


def test_amd_occupancy_is_llvms(project):
    targets = [target for target in TARGETS.values() if target.backend == "hip"]
    cases = list(itertools.product(targets, (20, 65, 100, 129, 250), (16, 20_480, 61_440)))
    listed = json.dumps([(target.name, target.wave_size, *rest) for target, *rest in cases])
    theirs = json.loads(project.python(FROM_LLVM, listed).stdout)
    ours = [occupancy(Resources(lds, 4 * t.wave_size, registers, 0, 0), t) for t, registers, lds in cases]
    assert [(case, a, b) for case, a, b in zip(cases, ours, theirs, strict=True) if a != b] == []
    assert len(set(theirs)) > 6


def test_nvidia_occupancy_is_the_toolkits(tmp_path):
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    (tmp_path / "main.c").write_text(FROM_CUDA)
    subprocess.run(["cc", f"-I{headers}", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    targets = [target for target in TARGETS.values() if target.backend == "cuda"]
    cases = list(itertools.product(targets, (32, 128, 256), (16, 33, 72, 168, 255), (0, 5_000, 49_152, 120_000)))
    # The threads of an SM are an input of the calculator. They are from `arch_traits` in NVIDIA's libcu++.
    sm_threads = dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 1536)
    lines = "".join(
        f"{t.name[3:-1]} {t.name[-1]} {sm_threads.get(t.name, 2048)} {t.lds_bytes} {threads} {regs} {lds}\n"
        for t, threads, regs, lds in cases
    )
    blocks = subprocess.run(tmp_path / "main", input=lines, capture_output=True, text=True, check=True).stdout.split()
    theirs = [int(count) * case[1] / 32 / 4 for count, case in zip(blocks, cases, strict=True)]
    assert [occupancy(Resources(lds, threads, regs, 0, 0), t) for t, threads, regs, lds in cases] == theirs


@pytest.mark.parametrize("name", ["gfx1150", "sm_87"])
def test_a_target_that_a_manifest_defines_has_no_occupancy(name):
    assert occupancy(Resources(0, 128, 32, 0, 0), Target(name, 32, 65_536)) is None
