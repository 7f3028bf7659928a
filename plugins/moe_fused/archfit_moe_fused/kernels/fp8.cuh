// E4M3 weights as a slab. No device needs an instruction for them: their bits, put at a 16-bit
// float's sign and at the low end of its exponent, are their value times a power of two. The
// codes for NaN, which loading a checkpoint refuses, would count as 480.
#pragma once
#include "weight_only/layout.cuh"

// Widens the high byte of each half. In float16 that gives 2^-8 of the values, which the row's
// scale undoes. In bfloat16 it gives 2^-120, whose products would underflow, so they are scaled up
// here.
inline u32 widen(u32 word) {
  constexpr int kShift = Value::kIsBfloat16 ? 4 : 1;
  const u32 pair = keep_and_set(word >> kShift, 0x7f007f00 >> kShift, word & 0x80008000);
  return Value::kIsBfloat16 ? Value::multiply(pair, 0x7b807b80) : pair;
}

struct Slab {
  uint4 codes[2][kWarp];  // two words for each step, in which the lane's two rows alternate

  struct Share {
    u32 codes[2 * kChunkSteps];

    void decode(int step, u32 (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = widen(codes[2 * step + i / 2] << (i % 2 ? 0 : 8));
    }
  };

  Share share(int, int lane) const {
    const uint4 low = codes[0][lane], high = codes[1][lane];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
};
static_assert(sizeof(Slab) == SLAB_BYTES);
