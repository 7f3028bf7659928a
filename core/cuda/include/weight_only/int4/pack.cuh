// From the weight record to slabs.
#pragma once
#include "weight_only/int4/slab.cuh"

// A warp for each slab, from codes [outputs, inputs / 2], and scales and zeros [outputs, groups].
// A group that is longer than a slab has its scale and zero repeated.
extern "C" __global__ void pack(
    Slab* slabs, int outputs, int inputs, int swiglu,
    const u8* codes, const u16* scales, const u8* zeros, int groups) {
  const int lane = threadIdx.x, first_input = blockIdx.y * kSlabInputs;
  Slab& slab = slabs[i64(blockIdx.x) * gridDim.y + blockIdx.y];

  // What a table [outputs, columns] holds for one of this lane's rows at an input; 0 outside it.
  auto read = [&](const auto* table, int columns, int row, int input) -> u32 {
    const int packed = blockIdx.x * kTileRows + row * 8 + lane / 4;
    if (packed >= outputs || input >= inputs) return 0;
    return table[i64(given_row(packed, outputs, swiglu)) * columns + input / (inputs / columns)];
  };

#pragma unroll
  for (int chunk = 0; chunk < kSlabChunks; ++chunk) {
    u32 words[kChunkSteps] = {};
#pragma unroll
    for (int i = 0; i < 4 * kChunkSteps; ++i) {  // four pairs for each step
      const int input = first_input + chunk * kChunkInputs + i / 2 * 8 + lane % 4 * 2;
      const u32 two = read(codes, inputs / 2, i % 2, input);
      words[i / 4] |= (two & 15 | two >> 4 << 16) << i % 4 * 4;
    }
    slab.codes[chunk][lane] = {words[0], words[1], words[2], words[3]};
  }

  if (const int group = lane % 4, input = first_input + group * kGroupInputs; group < kSlabGroups) {
    auto of_row = [&](const auto* table, int row) { return read(table, groups, row, input); };
    slab.scales[group][lane / 4] = of_row(scales, 0) | of_row(scales, 1) << 16;
#if ZERO_POINTS
    slab.zeros[group][lane / 4] = of_row(zeros, 0) | of_row(zeros, 1) << 12;
#endif
  }
}
