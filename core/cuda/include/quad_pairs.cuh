// mma.m8n8k4, the one matrix instruction of Volta: float16 operands, and sums in float32.
//
// A warp runs four independent products of 8 x 4 times 4 x 8, one for each quad pair. Quad pair p
// is the lanes 4p to 4p + 3, and the four lanes 16 above them. From sm_80 on the assembler emulates
// the instruction, which gives the right results at no useful speed.
#pragma once
#include "ptx.cuh"

// The shuffle shows the assembler that the result is warp-uniform.
inline int this_warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }
inline int this_lane() { return threadIdx.x % kWarp; }
inline int quad_pair() { return this_lane() / 4 % 4; }

// This lane's place among the eight of its quad pair.
inline int place_in_pair() { return this_lane() % 4 + this_lane() / 16 * 4; }

// Which four neighbouring values of an operand a lane supplies.
enum class Run {
  // The four values of K, for A's row or B's column `place_in_pair()`.
  kAlongK,
  // Four of A's rows or of B's columns, from `this_lane() / 16 * 4` on, at K = `this_lane() % 4`.
  kAcrossK,
};

// A lane's share of its quad pair's 8 x 8 sums: two rows by two pairs of columns.
struct QuadPairSums {
  float values[8] = {};

  static int row(int i) { return this_lane() / 16 * 4 + (i & 2) + (this_lane() & 1); }
  static int column(int i) { return (i & 4) + (this_lane() & 2) + (i & 1); }

  template <Run kA = Run::kAlongK, Run kB = Run::kAlongK>
  void add_product(uint2 a, uint2 b) {
    float(&d)[8] = values;
#define MMA_884(layouts)                                                                      \
  asm volatile("mma.sync.aligned.m8n8k4." layouts ".f32.f16.f16.f32"                          \
               " {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"                     \
               " {%0, %1, %2, %3, %4, %5, %6, %7};"                                           \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]),      \
                 "+f"(d[6]), "+f"(d[7])                                                       \
               : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))
    if constexpr (kA == Run::kAlongK && kB == Run::kAlongK) MMA_884("row.col");
    else if constexpr (kA == Run::kAlongK) MMA_884("row.row");
    else if constexpr (kB == Run::kAlongK) MMA_884("col.col");
    else MMA_884("col.row");
#undef MMA_884
  }
};
