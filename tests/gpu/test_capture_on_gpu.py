"""A `load_inline` CUDA extension that was captured with no GPU runs with no nvcc, no C++ compiler and no ninja."""

import os

import pytest

pytestmark = pytest.mark.gpu

# TORCH_LIBRARY needs few of torch's headers, which keeps the compile short.
LIBRARY = '''
import torch
from torch.utils.cpp_extension import load_inline

CPP = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
void launch(float a, const float *x, float *y, int n);
static void axpy(double a, const at::Tensor &x, const at::Tensor &y) {
  launch(a, x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
}
TORCH_LIBRARY(captured, library) {
  library.def("axpy(float a, Tensor x, Tensor(a!) y) -> ()");
  library.impl("axpy", c10::kCUDA, &axpy);
}
"""
CUDA = """
__global__ void axpy_kernel(float a, const float *x, float *y, int n) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < n) y[at] += a * x[at];
}
void launch(float a, const float *x, float *y, int n) { axpy_kernel<<<(n + 255) / 256, 256>>>(a, x, y, n); }
"""

def axpy(a, x, y):
    load_inline("axpy", CPP, CUDA, is_python_module=False, no_implicit_headers=True)
    torch.ops.captured.axpy(a, x, y)
'''
PROGRAM = """
import shutil, torch, my_ext

assert not any(map(shutil.which, ("nvcc", "c++", "ninja")))
x, y = torch.randn(2, 1000, device="cuda")
expected = y + 2 * x
my_ext.axpy(2.0, x, y)
print(torch.equal(y, expected))
"""
ENTRY = """
- name: axpy
  call: my_ext:axpy
  args: [2.0, "fp32[8]", "fp32[8]"]
  capture: {TORCH_EXTENSIONS_DIR: "*.so"}
"""


def test_a_captured_cuda_extension_is_served_with_no_nvcc(project, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    project.write("my_ext.py", LIBRARY)
    project.manifest(ENTRY, targets="sm_90")
    (variant,) = project.build(env={"CUDA_HOME": os.environ.get("CUDA_HOME", "/usr/local/cuda")})["variants"]
    assert variant["resources"]["registers"] > 0
    env = {"PATH": "/nowhere", "CUDA_HOME": "/nowhere", "TMPDIR": str(tmp_path)}
    # An image's own list of architectures is served. With none, the real GPU gives the same command as the virtual one.
    for options, variables in (([], {"TORCH_CUDA_ARCH_LIST": "8.0 9.0a"}), (["--exact"], {})):
        done = project.served(PROGRAM, "--allow-host-code", "--no-cpp-compiles", *options, env=env | variables)
        assert done.stdout == "True\n"
