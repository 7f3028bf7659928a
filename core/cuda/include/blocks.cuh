// A warp's 16 x 16 blocks of 16-bit values: between sums, operands and shared memory.
#pragma once
#include "mma.cuh"

// As an A operand. Its pair i is sums[i / 2][2 * (i % 2)] and the next one.
using Block = u32[4];

// Where pair i lies. From 4 on, i counts through further blocks to the right.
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

// Lines of 16-byte pieces in shared memory, swizzled as mma.cuh describes.
template <int LINES, int PIECES>
struct Swizzled {
  uint4 pieces[LINES][PIECES];

  uint4* piece(u32 line, u32 nth) { return &pieces[line][nth ^ line % 8]; }

  // What a lane names to move the block at (16 * down, 16 * across), or flipped its transpose.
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

// From sm_90 on.
template <bool FLIPPED = false>
inline void store_block(void* row, const Block& b) {
#define STORE(flip)                                                                       \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" flip ".shared.b16 [%4], {%0, %1, %2, %3};" \
               :: "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(shared_address(row)) : "memory")
  if constexpr (FLIPPED) STORE(".trans"); else STORE("");
#undef STORE
}
