// FP8 tensor-core products, 32 inputs deep. Their sums lie in registers as mma.cuh describes.
#pragma once
#include "mma.cuh"

inline void mma_e4m3(float (*sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : FOUR_SUMS(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Like `describe_swizzled`, for an operand that takes every other group of eight rows.
inline i64 describe_every_other(const void* rows) {
  return describe_swizzled(rows) + ((1024ll / 16) << 32);
}

// One plain row as the first of eight columns. The others start 16 bytes later each, and mean
// nothing: without a swizzle, wgmma takes a column's next 16 bytes from a given distance.
inline i64 describe_lone_row(const void* row) {
  return 1 << 16 | (shared_address(row) & 0x3ffff) / 16;
}

// Starts sums = a * b, or sums += a * b, for N columns and with both operands in shared memory.
template <int N>
inline void wgmma_e4m3(float (*sums)[4], i64 a, i64 b, bool adds) {
  static_assert(N == 8 || N <= 128 && N % 16 == 0 && N != 48);
#define LIST_80 LIST_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define LIST_112 LIST_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_80(i) SUMS_64(i), SUMS_16(i + 8)
#define SUMS_112(i) SUMS_96(i), SUMS_16(i + 12)
#define WIDTH(n, a_and_b, flag)                                                          \
  if constexpr (N == n)                                                                  \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0;"                           \
                 "  wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3"            \
                 "    {" LIST_##n "}, " a_and_b ", p, 1, 1; }"                           \
                 : SUMS_##n(0) : "l"(a), "l"(b), "r"(u32(adds)));
  WIDTH(8, "%4, %5", "%6")
  WIDTH(16, "%8, %9", "%10")
  WIDTH(32, "%16, %17", "%18")
  WIDTH(64, "%32, %33", "%34")
  WIDTH(80, "%40, %41", "%42")
  WIDTH(96, "%48, %49", "%50")
  WIDTH(112, "%56, %57", "%58")
  WIDTH(128, "%64, %65", "%66")
#undef WIDTH
}
