// wgmma products of a warpgroup's rows with a tile in shared memory. They are asynchronous, like
// those of mma.cuh.
#pragma once
#include "blocks.cuh"

using Tile = Swizzled<64, 8>;  // at a multiple of 1024 bytes
using Sums = float[8][4];  // 16 x 64 in each warp

inline void scale_columns(Sums& sums, const float* factors) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 pair = reinterpret_cast<const float2&>(factors[column_of(i)]);
    pair_of(sums, i).x *= pair.x, pair_of(sums, i).y *= pair.y;
  }
}

template <class Format, bool BY_LINES>
inline void start_step(Sums& sums, const Block& a, i64 b, bool adds) {
#define ISSUE(types)                                                                             \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0;"                                          \
               "  wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" LIST_64 "},"           \
               "    {%32,%33,%34,%35}, %36, p, 1, 1, %38; }"                                     \
               : SUMS_64(0)                                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(adds)),             \
                 "n"(int(BY_LINES)))
  if constexpr (Format::kIsBfloat16) ISSUE("bf16.bf16"); else ISSUE("f16.f16");
#undef ISSUE
}

// sums = a tile', or sums += that. A second tile continues the first one's lines.
template <class Format, int STEPS>
inline void times_transpose(Sums& sums, const Block (&a)[STEPS], Tile* tiles, bool adds = false) {
  const i64 b = describe_swizzled(tiles);
#pragma unroll
  for (int i = 0; i < STEPS; ++i)
    start_step<Format, false>(sums, a[i], b + (i / 4 * sizeof(Tile) + i % 4 * 32) / 16, adds || i);
}

// sums += a tile.
template <class Format>
inline void add_times(Sums& sums, const Block (&a)[4], Tile& tile) {
  const i64 b = describe_swizzled(&tile);
#pragma unroll
  for (int i = 0; i < 4; ++i) start_step<Format, true>(sums, a[i], b + i * sizeof(Tile) / 64, true);
}
