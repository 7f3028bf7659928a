// Moves a warp's 16 x 16 blocks of 16-bit values between accumulators, mma operands and shared
// memory.
#pragma once
#include "mma.cuh"

// A block as an A operand (fragment). Its pair i is sums[i / 2][2 * (i % 2)] and the next one.
using Block = u32[4];

// The row and column of pair i. From 4 on, i continues into further blocks to the right.
inline int row_of(int i) { return threadIdx.x % kWarp / 4 + 8 * (i % 2); }
inline int column_of(int i) { return threadIdx.x % 4 * 2 + 8 * (i / 2); }

inline float2& pair_of(float (*sums)[4], int i) {
  return reinterpret_cast<float2*>(sums[i / 2])[i % 2];
}

template <class Value>
inline void round_to(Block& block, float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) block[i] = Value::pack(pair_of(sums, i).x, pair_of(sums, i).y);
}

// Lines of 16-byte pieces in shared memory, swizzled as mma.cuh describes. Lines of only four
// pieces are swizzled in twos, since two of them span the banks.
template <int LINES, int PIECES>
struct Swizzled {
  uint4 pieces[LINES][PIECES];

  uint4* piece(u32 line, u32 nth) {
    return &pieces[line][nth ^ (PIECES == 4 ? line / 2 % 4 : line % 8)];
  }

  // The address that a lane gives to ldmatrix or stmatrix for the block at (16 * down, 16 *
  // across). With `transposed_block`, the flipped forms of those move the block's transpose.
  uint4* block(int down, int across) {
    const int lane = threadIdx.x % kWarp;
    return piece(16 * down + lane % 16, 2 * across + lane / 16);
  }
  uint4* transposed_block(int down, int across) {
    const int lane = threadIdx.x % kWarp;
    return piece(16 * down + lane / 16 * 8 + lane % 8, 2 * across + lane / 8 % 2);
  }
};

// ---- A flipped block has each of its 8 x 8 quarters transposed, which makes it a B operand. ----

inline u32 flip(u32 quarter) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return quarter;
}

inline void load_flipped(Block& b, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"(shared_address(row)) : "memory");
}

// stmatrix needs sm_90 or later.
template <bool FLIPPED = false>
inline void store_block(void* row, const Block& b) {
#define STORE(flip)                                                                       \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" flip ".shared.b16 [%4], {%0, %1, %2, %3};" \
               :: "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(shared_address(row)) : "memory")
  if constexpr (FLIPPED) STORE(".trans"); else STORE("");
#undef STORE
}
