// NVFP4 as a slab of the weight-only skeleton, of one chunk.
//
// An E2M1 value's bits, put at a 16-bit float's sign and at the low end of its exponent, are that
// value times a tiny power of two. So decoding only moves bits, and one exact multiplication by the
// block's scale follows. Packing scatters the bits so that moving them back takes the fewest steps.
#pragma once
#include "weight_only/layout.cuh"

// The word is rotated left, and then these bits of each half are kept.
struct Move {
  int rotation;
  u32 bits;

  u32 extract(u32 word) const { return rotate_left(word, rotation) & bits * 0x10001; }
  u32 extract(u32 word, u32 set) const {
    return keep_and_set(rotate_left(word, rotation), bits * 0x10001, set);
  }
  u32 insert(u32 pair) const { return rotate_left(pair & bits * 0x10001, -rotation & 31); }
};

constexpr int kMantissaBit = Value::kIsBfloat16 ? 6 : 9;  // where a code's lowest bit belongs

// A word holds a lane's four pairs of one step. A pair is made of one move, or of two.
inline Move code_move(int pair, int part) {
  constexpr Move kBfloat16[4][2] = {
      {{0, 0x81c0}}, {{6, 0x81c0}}, {{28, 0x81c0}}, {{2, 0x80c0}, {26, 0x0100}}};
  constexpr Move kFloat16[4][2] = {
      {{0, 0x8e00}}, {{8, 0x8e00}}, {{5, 0x0e00}, {15, 0x8000}}, {{29, 0x0e00}, {7, 0x8000}}};
  return Value::kIsBfloat16 ? kBfloat16[pair][part] : kFloat16[pair][part];
}

// A block's scale is kept as the five exponent and three mantissa bits of float16(128 * scale): it
// has no sign and is never subnormal. A word holds those of two steps, for a lane's two rows.
inline Move scale_move(int step) { return {step % 2 * 8, 0xffu << (kMantissaBit - 2)}; }

// With these three bits on top of its exponent, a bfloat16 scale makes up for its wider range.
// Either way a decoded weight is 2^-7 of the true one, which the row's scale undoes.
constexpr u32 kScaleBias = Value::kIsBfloat16 ? 0x70007000 : 0;

struct Slab {
  uint4 codes[kWarp];
  uint2 scales[kWarp / 4];

  struct Share {
    static constexpr int kScaleSteps = 1;

    u32 codes[4], scales[2];

    void decode(int step, u32 (&a)[4]) const {
      const u32 both = scale_move(step).extract(scales[step / 2], kScaleBias);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 word = codes[step];
        const u32 pair = code_move(i, 0).extract(word) | code_move(i, 1).extract(word);
        a[i] = Value::multiply(pair, i % 2 ? both_high(both) : both_low(both));
      }
    }
  };

  Share share(int, int lane) const {
    const uint4 words = codes[lane];
    const uint2 factors = scales[lane / 4];
    return {{words.x, words.y, words.z, words.w}, {factors.x, factors.y}};
  }
};
static_assert(sizeof(Slab) == SLAB_BYTES);
