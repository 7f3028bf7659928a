// The layer's shape, and pointwise work on the pieces of a head.
#pragma once
#include "approximate.cuh"
#include "pieces.cuh"

using Value = VALUE;

constexpr int kKeyHeads = KEY_HEADS, kValueHeads = VALUE_HEADS, kGroup = kValueHeads / kKeyHeads;
constexpr int kHeadWidth = 128, kHeadPieces = kHeadWidth / 8;
constexpr int kTaps = TAPS, kRowPieces = (2 * kKeyHeads + kValueHeads) * kHeadPieces;  // of qkv
constexpr int kRing = RING;  // the inputs that the conv state keeps, which is more with drafts

// The raw b and a, and the weights that turn them into beta and the decay.
struct RawGates {
  const u16 *b, *a;
  i64 b_stride, a_stride;
  const float *a_log, *dt_bias;

  float beta(int row, int head) const { return sigmoid(Value::unpack(b[row * b_stride + head]).x); }

  // The logarithm is to the base 2. Far below 0, 1 + e would round to 1 and slowly decaying heads
  // would not decay at all, so a series is used there.
  float log_decay(int row, int head) const {
    const float x = kLog2E * (Value::unpack(a[row * a_stride + head]).x + dt_bias[head]);
    const float e = two_to(-fabsf(x));
    const float series = kLog2E * e * (1 - e * (0.5f - e * (1.f / 3)));
    const float tail = e < 1.f / 64 ? series : __log2f(1 + e);
    return -two_to(kLog2E * a_log[head]) * (fmaxf(x, 0) + tail);
  }
};

// The store is predicated, since a branch would keep the compiler from interleaving the work of
// several pieces.
inline void store_if(bool wanted, uint4* to, uint4 piece) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }"
               :: "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w),
                  "l"(__cvta_generic_to_global(to)), "r"(u32(wanted)));
}

// Sums the squares of each of HEADS heads, across the PIECES neighbouring lanes that hold it.
template <int PIECES = kHeadPieces, int HEADS>
inline void add_up_squares(float (&sums)[HEADS], const Eight (&own)[HEADS]) {
#pragma unroll
  for (int i = 0; i < HEADS; ++i) {
    sums[i] = 0;
    for (float value : own[i]) sums[i] += value * value;
  }
#pragma unroll
  for (int distance = 1; distance < PIECES; distance *= 2)
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
}

// L2-normalizes heads of q or k, and scales q by 1 / sqrt(head width).
template <int HEADS>
inline void normalize(Eight (&own)[HEADS], bool is_query) {
  float sums[HEADS];
  add_up_squares(sums, own);
#pragma unroll
  for (int i = 0; i < HEADS; ++i) {
    const float scale = inverse_root((sums[i] + L2_EPS) * (is_query ? kHeadWidth : 1));
    for (float& value : own[i]) value *= scale;
  }
}
