"""Code objects assembled from source of our own, with metadata as people write it by hand."""

from types import SimpleNamespace

SOURCE = """
.text
.globl {name}
.p2align 8
.type {name},@function
{name}:
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel {name}
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size {lds}
  .amdhsa_next_free_vgpr 8
  .amdhsa_next_free_sgpr 16
  .amdhsa_accum_offset 4
.end_amdhsa_kernel
.amdgpu_metadata
---
amdhsa.version: [1, 0]
amdhsa.kernels:
  - .name: {name}
    .symbol: {name}.kd
    .sgpr_count: 16
    .vgpr_count: 8
    .kernarg_segment_size: 48
    .kernarg_segment_align: 4
    .group_segment_fixed_size: 0
    .private_segment_fixed_size: 0
    .wavefront_size: 64
    .max_flat_workgroup_size: 256
    .reqd_workgroup_size: [64, 2, 1]
    .args:
      - {{.name: out, .size: 8, .offset: 0, .value_kind: global_buffer, .address_space: global}}
      - {{.name: pad, .size: 8, .offset: 8, .value_kind: by_value, .value_type: i32}}
      - {{.name: count, .size: 4, .offset: 16, .value_kind: by_value, .value_type: i32}}
      - {{.name: pad, .size: 4, .offset: 20, .value_kind: by_value, .value_type: i32}}
      - {{.name: gain, .size: 4, .offset: 24, .value_kind: by_value, .value_type: f32}}
      - {{.name: shape, .size: 12, .offset: 36, .value_kind: by_value}}
...
.end_amdgpu_metadata
"""


def assemble(path, target, name, lds=0, flags=None):
    """`flags` replaces the ABI version and the features' bits of e_flags."""
    from triton._C.libtriton import llvm
    from triton.backends.amd.compiler import HIPBackend

    llvm.init_targets()
    path.parent.mkdir(parents=True, exist_ok=True)
    code = bytearray(HIPBackend.make_hsaco(SOURCE.format(name=name, lds=lds), {}, SimpleNamespace(arch=target)))
    if flags:
        code[8], code[49] = flags
    path.write_bytes(code)
