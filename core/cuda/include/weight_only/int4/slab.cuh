// Grouped int4 as a slab of the weight-only skeleton: 16 rows by 128 inputs.
//
// Codes are not converted: a mask leaves each where it lies in its byte, as the low bits of a
// 16-bit float. Zero points are read in the same way, so whatever else those floats hold cancels
// in code - zero, which is exact. That takes nine instructions for eight weights.
#pragma once
#include "weight_only/layout.cuh"

constexpr int kGroupInputs = GROUP_INPUTS, kSlabGroups = kSlabInputs / kGroupInputs;
constexpr int kChunkGroups = divide_up(kChunkInputs, kGroupInputs);

// A lane has two rows, the first in the low nibbles and the second in the high ones.
constexpr u32 nibbles_of(int row) { return 0x000f000f << 4 * row; }
inline u32 twice(u32 pair, int row) { return row ? both_high(pair) : both_low(pair); }

// In float16, a nibble counts in ones under the exponent of 1024 or of 64. In bfloat16 the high one
// reaches into the exponent, so both are read as subnormals, and multiplied up as far as can be.
// Then they count in 2^-6, which the row's scale undoes.
constexpr u32 exponent_of(int row) { return Value::kIsBfloat16 ? 0 : row ? 0x54 : 0x64; }
constexpr u32 kLifts = Value::kIsBfloat16 ? 0x7d007f00 : 0x3c003c00;  // 2^127 and 2^123, or ones

// From a byte for each row to the pair that cancels them.
inline u32 negate_zeros(u32 bytes) {
  const u32 pair = __byte_perm(bytes, exponent_of(0) | exponent_of(1) << 8 | 0x8080, 0x5140);
  return Value::kIsBfloat16 ? Value::multiply(pair, kLifts) : pair;
}

struct Slab {
  uint4 codes[kSlabChunks][kWarp];     // a word for each step
  u32 scales[kSlabGroups][kWarp / 4];  // a pair for the two rows
#if ZERO_POINTS
  u16 zeros[kSlabGroups][kWarp / 4];   // a byte for each, with the row's own nibble
  u32 zeros_of(int group, int lane) const { return zeros[group][lane / 4]; }
#else
  u32 zeros_of(int, int) const { return 0x8008; }  // eights
#endif

  struct Share {
    static constexpr int kScaleSteps = kChunkSteps / kChunkGroups;

    u32 codes[kChunkSteps], scales[kChunkGroups], zeros[kChunkGroups];

    u32 scales_of(int step) const { return scales[step / kScaleSteps]; }

    void decode_unscaled(int step, u32 (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 row = i % 2, word = codes[step] >> i / 2 * 8, zero = zeros[step / kScaleSteps];
        const u32 pair = keep_and_set(word, nibbles_of(row), exponent_of(row) * 0x01000100);
        a[i] = Value::multiply_add(pair, twice(kLifts, row), twice(zero, row));
      }
    }

    void decode(int step, u32 (&a)[4]) const {
      decode_unscaled(step, a);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = Value::multiply(a[i], twice(scales_of(step), i % 2));
    }
  };

  Share share(int chunk, int lane) const {
    const uint4 words = codes[chunk][lane];
    Share share = {{words.x, words.y, words.z, words.w}};
#pragma unroll
    for (int i = 0; i < kChunkGroups; ++i) {
      const int group = u32(chunk) * kChunkInputs / kGroupInputs + i;
      share.scales[i] = scales[group][lane / 4];
      share.zeros[i] = negate_zeros(zeros_of(group, lane));
    }
    return share;
  }
};
static_assert(sizeof(Slab) == SLAB_BYTES);
