// From the weight record to slabs.
#pragma once
#include "weight_only/nvfp4/slab.cuh"

// From the magnitude of an E4M3 value. NaN stays NaN.
inline u32 encode_scale(u32 magnitude) {
  if (magnitude == 0x7f) return 0xff;
  return Float16::pack(__uint_as_float(magnitude << 20) * 0x1p127f, 0) >> 7;
}

inline u32 place_code(u32 code) { return (code & 8) << 12 | (code & 7) << kMantissaBit; }

// A warp for each slab, from codes [outputs, inputs / 2] and block scales [outputs, inputs / 16].
extern "C" __global__ void pack(
    Slab* slabs, int outputs, int inputs, int swiglu, const u8* codes, const u8* block_scales) {
  const int lane = threadIdx.x, tile = blockIdx.x, chunk = blockIdx.y;
  const int blocks = inputs / kStepInputs;
  u32 words[kChunkSteps] = {}, scales[kChunkSteps / 2] = {};
#pragma unroll
  for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = tile * kTileRows + i % 2 * 8 + lane / 4, column = chunk * kChunkSteps + step;
      if (row >= outputs || column >= blocks) continue;
      const i64 block = i64(given_row(row, outputs, swiglu)) * blocks + column;
      const u32 scale = block_scales[block], magnitude = scale & 0x7f;
      // The codes take over what the stored scale cannot say: a sign, and zero.
      const u32 two = magnitude ? codes[8 * block + i / 2 * 4 + lane % 4] ^ (scale >> 7) * 0x88 : 0;
      const u32 pair = place_code(two) | place_code(two >> 4) << 16;
      words[step] |= code_move(i, 0).insert(pair) | code_move(i, 1).insert(pair);
      const u32 placed = encode_scale(magnitude) << (kMantissaBit - 2 + i % 2 * 16);
      scales[step / 2] |= scale_move(step).insert(placed);
    }
  }
  Slab& to = slabs[i64(tile) * gridDim.y + chunk];
  to.codes[lane] = {words[0], words[1], words[2], words[3]};
  if (lane % 4 == 0) to.scales[lane / 4] = {scales[0], scales[1]};
}
