// out[M, N] = x[M, K] @ w[N, K].T in bf16, on the matrix cores. K is a multiple of 32.
// A block computes BLOCK_M x BLOCK_N of the result, and its WAVES waves share out the columns.
#include "matrix_core.h"

// Rows past the end repeat the last one. Their results are not stored.
__device__ inline Piece load_piece(const bf16 *matrix, int top, int rows, int depth, int K, int lane) {
  Piece piece;
#pragma unroll
  for (int at = 0; at < LANE_ROWS; at++) {
    const int64_t row = min(top + piece_row(lane, at), rows - 1);
    piece.rows[at] = *reinterpret_cast<const uint4 *>(matrix + row * K + depth + piece_column(lane));
  }
  return piece;
}

template <int BLOCK_M, int BLOCK_N, int WAVES>
__global__ void __launch_bounds__(WAVES * WAVE)
    gemm(const bf16 *__restrict__ x, const bf16 *__restrict__ w, bf16 *__restrict__ out, int M, int N, int K) {
  static_assert(BLOCK_M % 16 == 0 && BLOCK_N % (16 * WAVES) == 0, "each wave needs whole tiles of 16 x 16");
  constexpr int DOWN = BLOCK_M / 16, ACROSS = BLOCK_N / WAVES / 16;
  const int lane = threadIdx.x % WAVE, blocks_down = (M + BLOCK_M - 1) / BLOCK_M;
  const int top = blockIdx.x % blocks_down * BLOCK_M;
  const int left = blockIdx.x / blocks_down * BLOCK_N + threadIdx.x / WAVE * ACROSS * 16;

  Tile sums[DOWN][ACROSS] = {};
  for (int depth = 0; depth < K; depth += 32) {
    Piece weights[ACROSS];
#pragma unroll
    for (int j = 0; j < ACROSS; j++) weights[j] = load_piece(w, left + 16 * j, N, depth, K, lane);
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
      const Piece inputs = load_piece(x, top + 16 * i, M, depth, K, lane);
#pragma unroll
      for (int j = 0; j < ACROSS; j++) multiply_add(sums[i][j], inputs, weights[j]);
    }
  }

#pragma unroll
  for (int tile = 0; tile < DOWN * ACROSS; tile++) {
    const int i = tile / ACROSS, j = tile % ACROSS;
#pragma unroll
    for (int at = 0; at < LANE_SUMS; at++) {
      const int row = top + 16 * i + tile_row(lane, at), column = left + 16 * j + tile_column(lane, at);
      if (row < M && column < N) out[int64_t(row) * N + column] = bf16(float(sums[i][j][at]));
    }
  }
}
