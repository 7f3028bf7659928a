// Repacks the tensors of an Int4Weight, or of a bank of them, in one launch.
#include "layout.cuh"

// A warp packs one step of one tile, and the grid's first axis is the tile within the bank.
// With `interleaved`, rows [gate | up] become alternating columns. Padding has a scale of 0 or
// meets inputs of 0.
extern "C" __global__ void pack(
    Codes* codes, Records* records, int tiles, int steps, int groups,
    const u8* source_codes, const u16* scales, const u8* zeros, int outputs, int inputs,
    int interleaved) {
  const int column = threadIdx.x % kWarp, step = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp;
  if (step >= steps) return;
  const i64 tile = blockIdx.x;
  const int output = tile % tiles * kTile + column;
  const bool exists = output < outputs;
  const int source = interleaved ? output % 2 * (outputs / 2) + output / 2 : output;
  const i64 row = tile / tiles * outputs + source;

  u32 words[kStepWords] = {};
#pragma unroll
  for (int i = 0; i < kStep; i += 2) {
    const int input = step * kStep + i;
    const u32 two = exists && input < inputs ? source_codes[(row * inputs + input) / 2] : 0;
    words[i / kWordInputs] |= (two & 15) << shift_of(i % kWordInputs);
    words[i / kWordInputs] |= (two >> 4) << shift_of(i % kWordInputs + 1);
  }
  codes[tile * steps + step].columns[column] = {words[0], words[1], words[2], words[3]};

  if (step % (steps / groups)) return;
  const int group = step / (steps / groups);
  const i64 place = row * groups + group;
  u32 record = exists ? scales[place] | (zeros ? zeros[place] : 8) << 16 : 0;
  if (RECORD_BYTES == 4) record = with_bias(record);
  u8* bytes = reinterpret_cast<u8*>(records + tile * groups + group) + column * RECORD_BYTES;
#pragma unroll
  for (int i = 0; i < RECORD_BYTES; ++i) bytes[i] = record >> 8 * i;
}
