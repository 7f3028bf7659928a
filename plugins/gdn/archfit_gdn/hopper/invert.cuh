// inverse(I - M) for a strictly lower 64 x 64 M, by forward substitution on tensor cores. Whatever
// M's diagonal holds is ignored. No entry exceeds 1, so operands are float16, which has three more
// bits than bfloat16.
#pragma once
#include "tiles.cuh"

// sums += a b
inline void multiply_blocks(float (*sums)[4], const Block& a, const Block& flipped_b) {
  mma<Float16>(sums, a, flipped_b[0], flipped_b[1]);
  mma<Float16>(sums + 1, a, flipped_b[2], flipped_b[3]);
}

// Inverts a 16 x 16 block in place, by doubling the size of the diagonal blocks that are already
// inverted.
inline void invert_block(Block& m) {
  float inverse[2][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = row_of(i), column = column_of(i);
    const float neighbour = row == column + 1 ? Float16::unpack(m[i]).x : 0;
    pair_of(inverse, i) = {row == column ? 1 : neighbour, row == column + 1 ? 1.f : 0};
  }
#pragma unroll
  for (int level = 1; level < 4; ++level) {
    Block known, corners, flipped;
    round_to<Float16>(known, inverse);
#pragma unroll
    for (int i = 0; i < 4; ++i) corners[i] = (row_of(i) ^ column_of(i)) >> level == 1 ? m[i] : 0;
    float half_way[2][4] = {};
    for (int i = 0; i < 4; ++i) flipped[i] = flip(corners[i]);
    multiply_blocks(half_way, known, flipped);
    round_to<Float16>(corners, half_way);
    for (int i = 0; i < 4; ++i) flipped[i] = flip(known[i]);
    multiply_blocks(inverse, corners, flipped);
  }
  round_to<Float16>(m, inverse);
}

// Each of the block's four warps has stored 16 rows of M, and gets those of the inverse T.
// With D[j] the inverses on the diagonal,
//   T[i, j] = (I[i, j] + sum over k > j of T[i, k] M[k, j]) D[j].
inline void invert(Sums& rows, Tile& m) {
  const int warp = threadIdx.x / kWarp;
  Block known[4], operand;
  __syncwarp();
  load_matrices(operand, m.block(warp, warp));
  invert_block(operand);
  __syncwarp();
  store_block(m.block(warp, warp), operand);
  __syncthreads();

#pragma unroll
  for (int j = 3; j >= 0; --j) {
    float sum[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int gap = 16 * (warp - j) + row_of(i) - column_of(i);
      pair_of(sum, i) = {gap == 0 ? 1.f : 0, gap == 1 ? 1.f : 0};
      pair_of(rows + 2 * j, i) = {};
    }
#pragma unroll
    for (int k = 3; k > j; --k) {
      load_flipped(operand, m.block(k, j));
      multiply_blocks(sum, known[k], operand);
    }
    round_to<Float16>(known[j], sum);
    load_flipped(operand, m.block(j, j));
    multiply_blocks(rows + 2 * j, known[j], operand);
    round_to<Float16>(known[j], rows + 2 * j);
  }
}
