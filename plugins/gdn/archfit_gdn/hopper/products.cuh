// The products of a band of rows with the k and q of every token, on tensor cores.
//
// TF32 has 11 bits, so each operand is split into those and the rest. Three of the four partial
// products then give about 20 bits.
#pragma once
#include "updates.cuh"

constexpr int kTokens = TOKENS;  // the most that a sequence may have
constexpr int kTokensPerMma = 4, kLaneTokens = kTokens / kTokensPerMma;
static_assert(kRowLanes == kTokensPerMma && kTokens % kTokensPerMma == 0);

// Each token's k, and then its q. The padding puts neighbours into different banks.
using Vectors = float4[2 * kTokens][kRowQuads + kRowLanes];

// A row's products with the k (x) and the q (y) of a lane's tokens. The four lanes that share the
// row take the tokens in turn.
using Products = float2[kLaneTokens];

template <int N>
struct Split {
  u32 high[N], low[N];

  Split(const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      high[i] = __float_as_uint(values[i]) & 0xffffe000;
      low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
    }
  }
};

// With g = lane / 4 and t = lane % 4:
//   a[i]    is at row g + 8 * (i % 2), in column t + 4 * (i / 2);
//   b[i]    is at row t + 4 * i, in column g;
//   sums[i] is at row g + 8 * (i / 2), in column 2 * t + i % 2.
inline void mma_tf32(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The products of a band with the vectors, summed over the quads that have been added.
class BandProducts {
  float sums[kLaneTokens][3][4] = {};  // apart for each partial product, so that mmas overlap

  float sum(int n, int i) const { return sums[n][0][i] + (sums[n][1][i] + sums[n][2][i]); }

  void add(int n, const Split<4>& a, const Split<2>& b) {
    mma_tf32(sums[n][0], a.high, b.high);
    mma_tf32(sums[n][1], a.high, b.low);
    mma_tf32(sums[n][2], a.low, b.high);
  }

 public:
  // Takes the lane's quad `i` of its two rows. A sum may have its terms in any order, so quads
  // serve as operands just as they lie, if the lane brings the same quad of a vector.
  void add(float4 upper, float4 lower, const Vectors& vectors, int i) {
    const Split<4> front({upper.x, lower.x, upper.y, lower.y});
    const Split<4> back({upper.z, lower.z, upper.w, lower.w});
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) {
      const float4 quad = vectors[2 * kTokensPerMma * n + threadIdx.x % kWarp / 4][quad_of(i)];
      add(n, front, Split<2>({quad.x, quad.y}));
      add(n, back, Split<2>({quad.z, quad.w}));
    }
  }

  // Gives those of the lane's upper row, or with a `half` of 1 those of its lower one.
  void get(Products& products, int half) const {
#pragma unroll
    for (int n = 0; n < kLaneTokens; ++n) products[n] = {sum(n, 2 * half), sum(n, 2 * half + 1)};
  }
};
