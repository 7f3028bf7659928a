// FP8 (E4M3) as a slab of the weight-only skeleton: one chunk, or with scales by group, two.
//
// No device needs an instruction for it. A value's bits, put at a 16-bit float's sign and at the
// low end of its exponent, are that value times 2^-8 in float16 and 2^-120 in bfloat16. The codes
// for NaN, which loading a checkpoint refuses, would count as 480.
#pragma once
#include "weight_only/layout.cuh"

constexpr int kGroupInputs = GROUP_INPUTS;  // or 0, if only rows have scales
constexpr int kChunkGroups = kGroupInputs ? divide_up(kChunkInputs, kGroupInputs) : 1;

// A word holds a pair for each of a lane's two rows. The first pair's bits are in their places. The
// second's fill the gaps, as two runs that are each a rotation away from their places.
constexpr int kMantissaBit = Value::kIsBfloat16 ? 4 : 7;  // where a code's lowest bit belongs
constexpr u32 kPairBits = (0x8000 | 0x7f << kMantissaBit) * 0x10001u;
constexpr u32 kFirstRun = Value::kIsBfloat16 ? 0x80f080f0 : 0x3f803f80;
constexpr u32 kSecondRun = kPairBits ^ kFirstRun;
constexpr int kFirstRotation = Value::kIsBfloat16 ? 4 : 7;
constexpr int kSecondRotation = Value::kIsBfloat16 ? 28 : 1;

// Products of bfloat16's tiny values would underflow, so they are multiplied by 2^120. A group's
// scale, which is at most 1, has that factor in it. In float16 it has 2^15, for the widest range.
constexpr float kLift = Value::kIsBfloat16 ? 0x1p120f : 0x1p15f;

struct Slab {
  uint4 codes[kSlabChunks][2][kWarp];  // two words for each step
#if GROUP_INPUTS
  u32 scales[kSlabInputs / kGroupInputs][kWarp / 4];  // a pair for the two rows
  u32 scales_of(u32 input, int lane) const { return scales[input / kGroupInputs][lane / 4]; }
#else
  u32 scales_of(u32, int) const { return 0x7b807b80; }  // kLift in bfloat16
#endif

  struct Share {
    static constexpr int kScaleSteps = 1;

    u32 codes[2 * kChunkSteps], scales[kChunkGroups];

    void decode(int step, u32 (&a)[4]) const {
      const u32 both = scales[step * kChunkGroups / kChunkSteps];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const u32 word = codes[2 * step + i / 2];
        a[i] = word & kPairBits;
        a[i + 1] = keep_and_set(rotate_left(word, kFirstRotation), kFirstRun,
                                rotate_left(word, kSecondRotation) & kSecondRun);
        if (!kGroupInputs && !Value::kIsBfloat16) continue;
        a[i] = Value::multiply(a[i], both_low(both));
        a[i + 1] = Value::multiply(a[i + 1], both_high(both));
      }
    }
  };

  Share share(int chunk, int lane) const {
    const uint4 low = codes[chunk][0][lane], high = codes[chunk][1][lane];
    Share share = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
#pragma unroll
    for (int i = 0; i < kChunkGroups; ++i)
      share.scales[i] = scales_of(chunk * kChunkInputs + i * kGroupInputs, lane);
    return share;
  }
};
static_assert(sizeof(Slab) == SLAB_BYTES);
