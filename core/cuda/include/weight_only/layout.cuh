// How the skeleton wants a weight packed, and what it needs to know of the format.
//
// A tile is 16 rows, and a chunk is 64 inputs of a tile: four steps of a tensor-core product. A
// slab is one chunk, or two so that a scale can span both. The matrix is Slab[tiles][slabs], and a
// stage's worth of zero bytes follows it. Padding meets zeros in x, and so does the next tile where
// a tile's last stage runs on into it. So all of it must decode to finite values.
// For SwiGLU, gate and up rows alternate. Each row has a float32 scale, which multiplies its sum.
//
// A format defines `Slab`, a multiple of 16 bytes, with
//   Share share(int chunk, int lane)     a lane's part of one of its chunks, as registers
//   Share::decode(int step, a)           that lane's A operand of a step, as mma.cuh lays it out
//   Share::kScaleSteps                   how many steps of a chunk have one scale: 1, 2 or 4
// and with kScaleSteps > 1 also
//   Share::decode_unscaled(int step, a)
//   u32 Share::scales_of(int step)       a pair of Values, for the rows lane / 4 and lane / 4 + 8
#pragma once
#include "ptx.cuh"

using Value = VALUE;  // Bfloat16 or Float16

constexpr int kTileRows = 16, kChunkInputs = 64, kStepInputs = 16;
constexpr int kChunkSteps = kChunkInputs / kStepInputs;
constexpr int kSlabChunks = SLAB_CHUNKS, kSlabInputs = kSlabChunks * kChunkInputs;

// Activations move in pieces of 16 bytes.
constexpr int kPieceInputs = 8, kChunkPieces = kChunkInputs / kPieceInputs;

// Which row of the matrix as it was given goes to this row of the packed one.
inline int given_row(int packed_row, int outputs, bool swiglu) {
  return swiglu ? packed_row / 2 + packed_row % 2 * (outputs / 2) : packed_row;
}
