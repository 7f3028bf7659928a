// A page of one KV head in shared memory, and its way into the A operands of decode's products.
#pragma once
#include "blocks.cuh"
#include "layer.cuh"

using Page = Swizzled<kPage, kCachedPieces>;

constexpr int kLoadedSteps = kFp8 ? 2 : 1;  // how many steps of a product one ldmatrix serves
using Blocks = Block[kLoadedSteps];

inline void widen_e4m3(Block& block, u16 first, u16 second, u16 third, u16 fourth) {
  block[0] = e4m3_to_float16(first), block[1] = e4m3_to_float16(second);
  block[2] = e4m3_to_float16(third), block[3] = e4m3_to_float16(fourth);
}

// In FP8 a lane gets four neighbouring values of a key, where an operand has two pairs that are
// eight apart. The order does not matter to a dot product, if the queries have the same.
inline int query_column(int i) {
  return kFp8 ? i / 2 * 16 + threadIdx.x % 4 * 4 + i % 2 * 2 : column_of(2 * i);
}

inline void load_keys(Blocks& blocks, Page& page, int nth) {
  load_matrices(blocks[0], page.block(0, nth));
  if constexpr (kFp8) {
#pragma unroll
    for (int step = 1; step >= 0; --step) {
      const u32 upper = blocks[0][2 * step], lower = blocks[0][2 * step + 1];
      widen_e4m3(blocks[step], upper, lower, upper >> 16, lower >> 16);
    }
  }
}

// In FP8 ldmatrix transposes pairs of values, so a lane's two rows of the sums are neighbours.
inline int summed_row(int i) { return kFp8 ? 2 * row_of(0) + i % 2 : row_of(i); }

inline void load_values(Blocks& blocks, Page& page, int nth) {
  load_flipped(blocks[0], kFp8 ? page.block(0, nth) : page.transposed_block(0, nth));
  if constexpr (kFp8) {
#pragma unroll
    for (int step = 1; step >= 0; --step) {
      const u32 early = __byte_perm(blocks[0][2 * step], 0, 0x3120);
      const u32 late = __byte_perm(blocks[0][2 * step + 1], 0, 0x3120);
      widen_e4m3(blocks[step], early, early >> 16, late, late >> 16);
    }
  }
}
