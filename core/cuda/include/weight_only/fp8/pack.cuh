// From the weight record to slabs.
#pragma once
#include "weight_only/fp8/slab.cuh"

inline u32 place_code(u32 code) { return (code & 0x80) << 8 | (code & 0x7f) << kMantissaBit; }

// A warp for each slab, from values [outputs, inputs] and, if there are groups, their scales
// [outputs, groups] as fractions of the row's. A group that is longer than a slab has its scale
// repeated.
extern "C" __global__ void pack(
    Slab* slabs, int outputs, int inputs, int swiglu,
    const u8* values, const float* scales, int group_size) {
  const int lane = threadIdx.x, first_input = blockIdx.y * kSlabInputs;
  Slab& slab = slabs[i64(blockIdx.x) * gridDim.y + blockIdx.y];

  // For one of this lane's rows: the entry of a table that has one for every `span` inputs, or 0.
  auto read = [&](const auto* table, int span, int row, int input) {
    const int packed = blockIdx.x * kTileRows + row * 8 + lane / 4;
    const i64 first = i64(given_row(packed, outputs, swiglu)) * divide_up(inputs, span);
    return packed < outputs && input < inputs ? table[first + input / span] : 0;
  };
  auto pair_at = [&](int row, int input) {
    const u32 even = read(values, 1, row, input), odd = read(values, 1, row, input + 1);
    return place_code(even) | place_code(odd) << 16;
  };

#pragma unroll
  for (int half = 0; half < 2 * kSlabChunks; ++half) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int input = first_input + (4 * half + i) * 8 + lane % 4 * 2;
      const u32 second = pair_at(1, input);
      words[i] = pair_at(0, input) | rotate_left(second & kFirstRun, 32 - kFirstRotation) |
                 rotate_left(second & kSecondRun, 32 - kSecondRotation);
    }
    slab.codes[half / 2][half % 2][lane] = {words[0], words[1], words[2], words[3]};
  }

#if GROUP_INPUTS
  if (const int group = lane % 4; group < kSlabInputs / kGroupInputs) {
    auto of_row = [&](int row) {
      return kLift * read(scales, group_size, row, first_input + group * kGroupInputs);
    };
    slab.scales[group][lane / 4] = Value::pack(of_row(0), of_row(1));
  }
#endif
}
