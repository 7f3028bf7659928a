// The two products of attention, as wgmmas. mma.cuh describes their operands and sums.
#pragma once
#include "blocks.cuh"
#include "prefill_block.cuh"

using Scores = float[kKeys / 8][4];
using Probabilities = Block[kKeys / 16];
using Sums = float[kWidth / 8][4];

#define LIST_80 LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 8)
#define IN_EACH_TYPE(n, operands, ...)                                                          \
  if constexpr (N == n && Operand::kIsBfloat16) ISSUE(n, "bf16.bf16", operands, __VA_ARGS__); \
  if constexpr (N == n && !Operand::kIsBfloat16) ISSUE(n, "f16.f16", operands, __VA_ARGS__);
#define ISSUE(n, types, operands, ...)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" LIST_##n "}, "      \
               operands ";" : SUMS_##n(0) : __VA_ARGS__)

// Starts sums = a * b^T, or with ADDS sums += a * b^T. Both operands are in shared memory.
template <int N, bool ADDS>
inline void wgmma_shared(float (*sums)[4], i64 a, i64 b) {
  IN_EACH_TYPE(80, "%40, %41, %42, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS)))
  IN_EACH_TYPE(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS)))
}

// Starts sums += a * b, where the lines of b run along its N columns.
template <int N>
inline void wgmma_untransposed(float (*sums)[4], const Block& a, i64 b) {
#define A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  IN_EACH_TYPE(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", A_AND_B)
  IN_EACH_TYPE(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", A_AND_B)
#undef A_AND_B
}
#undef ISSUE
#undef IN_EACH_TYPE

// Starts scores = queries * keys^T, as one group of wgmmas.
inline void start_scores(Scores& scores, const Tile<kGroupRows>& queries, const Tile<kKeys>& keys) {
  const i64 a = describe_swizzled(&queries), b = describe_swizzled(&keys);
  open_wgmmas();
  wgmma_shared<kKeys, false>(scores, a, b);
#pragma unroll
  for (int step = 1; step < kWidth / 16; ++step) {
    const int panel = step / 4, piece = step % 4 * 2;
    wgmma_shared<kKeys, true>(scores, a + panel * queries.kPanelPieces + piece,
                              b + panel * keys.kPanelPieces + piece);
  }
  commit_wgmmas();
}

// Starts sums += p * values, as one group of wgmmas.
inline void start_sums(Sums& sums, const Probabilities& p, const Tile<kKeys>& values) {
  constexpr int kColumns = kWidth < 128 ? kWidth : 128;
  // Here the descriptor's other stride is in use too: it leads from one panel to the next.
  const i64 b = describe_swizzled(&values) + (i64(values.kPanelPieces - 1) << 16);
  open_wgmmas();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
    for (int column = 0; column < kWidth; column += kColumns) {
      const int piece = column / 64 * values.kPanelPieces + step * 16 * 8;
      wgmma_untransposed<kColumns>(sums + column / 8, p[step], b + piece);
    }
  }
  commit_wgmmas();
}
