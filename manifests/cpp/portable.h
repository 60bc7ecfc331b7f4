// What differs between HIP and CUDA, for the kernels in this folder.
#pragma once

#ifdef __HIP__
using fp16 = _Float16;
using bf16 = __bf16;
#ifdef __GFX9__
constexpr int WAVE = 64;
#else
constexpr int WAVE = 32;
#endif
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using fp16 = __half;
using bf16 = __nv_bfloat16;
constexpr int WAVE = 32;
#endif

// Every lane gets the sum of the wave's values.
__device__ inline float wave_sum(float value) {
  for (int distance = WAVE / 2; distance; distance /= 2) {
#ifdef __HIP__
    value += __shfl_xor(value, distance);
#else
    value += __shfl_xor_sync(~0u, value, distance);
#endif
  }
  return value;
}
