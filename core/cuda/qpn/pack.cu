// Repacks a weight's codes and its groups' scales, or those of a bank, in one launch.
#include "qpn/layout.cuh"

// Returns `count` bytes of a row from `first` on, with zeros past its `length`.
inline u32 bytes_of(const u8* row, int length, int first, int count) {
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < count; ++i) word |= first + i < length ? u32(row[first + i]) << 8 * i : 0;
  return word;
}

inline u32 in_packed_order(u32 word) {
  if (kPieces > 1) return word;
  u32 packed = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) packed |= (word >> 4 * i & 15) << shift_of(i);
  return packed;
}

// A warp packs one step of one tile, and the grid's first axis is the tile within the bank. A row
// of the source has `code_bytes` of codes and `scale_bytes` of scales. With `interleaved`, rows
// [gate | up] become alternating columns. Padding decodes to 0 or meets inputs of 0.
extern "C" __global__ void pack(
    Codes* codes, u8* records, int tiles, int steps, int group_steps,
    const u8* source_codes, int code_bytes, const u8* scales, int scale_bytes, const u8* zeros,
    int outputs, int interleaved) {
  const int column = threadIdx.x % kWarp, step = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp;
  if (step >= steps) return;
  const i64 tile = blockIdx.x;
  const int output = tile % tiles * kTile + column;
  const bool exists = output < outputs;
  const int source = interleaved ? output % 2 * (outputs / 2) + output / 2 : output;
  const i64 row = tile / tiles * outputs + source;

  const auto word = [=](int nth) {
    const int first = (step * kPieces * 4 + nth) * 4, length = exists ? code_bytes : 0;
    return in_packed_order(bytes_of(source_codes + row * code_bytes, length, first, 4));
  };
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    uint4& piece = codes[tile * steps + step].pieces[i][column];
    piece = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
  }

  if (!RECORD_BYTES || step % group_steps) return;
  constexpr int kBytes = Decoder::kScaleBytes;
  const int group = step / group_steps, groups = divide_up(steps, group_steps);
  u32 record = 0;
  if (exists) {
    const u32 own = bytes_of(scales + row * scale_bytes, scale_bytes, group * kBytes, kBytes);
    record = Decoder::record_of(own, zeros ? zeros[row * groups + group] : 8);
  }
  u8* bytes = records + (tile * groups + group) * kGroupBytes + column * RECORD_BYTES;
#pragma unroll
  for (int i = 0; i < RECORD_BYTES; ++i) bytes[i] = record >> 8 * i;
}
