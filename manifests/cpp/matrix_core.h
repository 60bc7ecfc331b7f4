// One wave's product of two 16 x 32 pieces of bf16, summed into a 16 x 16 tile: MFMA on AMD, and mma.sync on NVIDIA.
//
// A lane holds 8 neighbouring values of K from each of its rows. The instructions order K differently, which does not
// change the sum, since both operands are loaded alike.
#pragma once
#include "portable.h"

// The rows of a piece that one lane loads, and the elements of a tile that it holds.
constexpr int LANE_ROWS = 64 / WAVE, LANE_SUMS = 256 / WAVE;

struct Piece { uint4 rows[LANE_ROWS]; };

#ifdef __HIP__
using Tile = float __attribute__((ext_vector_type(4)));

__device__ inline int piece_row(int lane, int) { return lane % 16; }
__device__ inline int piece_column(int lane) { return lane / 16 * 8; }
__device__ inline int tile_row(int lane, int at) { return lane / 16 * 4 + at; }
__device__ inline int tile_column(int lane, int) { return lane % 16; }

__device__ inline void multiply_add(Tile &sums, const Piece &a, const Piece &b) {
#ifdef __gfx950__
  using Eight = __bf16 __attribute__((ext_vector_type(8)));
  Eight left, right;
  __builtin_memcpy(&left, &a, sizeof a);
  __builtin_memcpy(&right, &b, sizeof b);
  sums = __builtin_amdgcn_mfma_f32_16x16x32_bf16(left, right, sums, 0, 0, 0);
#else
  using Four = short __attribute__((ext_vector_type(4)));
  Four left[2], right[2];
  __builtin_memcpy(left, &a, sizeof a);
  __builtin_memcpy(right, &b, sizeof b);
  for (int half = 0; half < 2; half++) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left[half], right[half], sums, 0, 0, 0);
  }
#endif
}
#else
using Tile = float[LANE_SUMS];

__device__ inline int piece_row(int lane, int at) { return lane / 4 + at * 8; }
__device__ inline int piece_column(int lane) { return lane % 4 * 8; }
__device__ inline int tile_row(int lane, int at) { return lane / 4 + at / 2 % 2 * 8; }
__device__ inline int tile_column(int lane, int at) { return at / 4 * 8 + lane % 4 * 2 + at % 2; }

__device__ inline void mma(float *sums, uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

__device__ inline void multiply_add(Tile &sums, const Piece &a, const Piece &b) {
  const uint4 upper = a.rows[0], lower = a.rows[1];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const uint4 right = b.rows[half];
    mma(sums + 4 * half, {upper.x, upper.y}, {lower.x, lower.y}, {right.x, right.y});
    mma(sums + 4 * half, {upper.z, upper.w}, {lower.z, lower.w}, {right.z, right.w});
  }
}
#endif
