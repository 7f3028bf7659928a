// The dense GEMM, and the dequantization to float16 for batches that cuBLAS serves better.
#include "product.cuh"

// out [rows, outputs] from x [rows, steps * 32]. A block is one pass. Blocks of the same tile are
// neighbours, so that all but the first find it in the L2 cache.
PASS_KERNEL gemm(
    u16* out, const u16* x, int rows, int outputs,
    const Codes* codes, const Records* records, int steps, int groups) {
  const int passes = divide_up(rows, kPassRows), warp = this_warp(), parts = blockDim.x / kWarp;
  const int tile = blockIdx.x / passes, first = blockIdx.x % passes * kPassRows;
  const int count = min(kPassRows, rows - first);

  const Matrix matrix = {codes, records, steps, groups};
  const u16* row = x + i64(first + min(own_row(), count - 1)) * steps * kStep;
  multiply<ScalarReader>(matrix.from_tile(tile), row, warp, parts).store(partials[warp]);
  __syncthreads();

  for (int i = threadIdx.x; i < count * kPairs; i += blockDim.x) {
    const float2 sum = add_up(partials, parts, i / kPairs, i % kPairs);
    const u32 pair = Float16::pack(sum.x, sum.y);
    const int column = tile * kTile + i % kPairs * 2;
    u16* to = out + i64(first + i / kPairs) * outputs + column;
    if (column < outputs) to[0] = pair;
    if (column + 1 < outputs) to[1] = pair >> 16;
  }
}

// out [tiles * 32, steps * 32]. A thread decodes a word, and the grid's second axis is the tile.
extern "C" __global__ void expand(
    uint4* out, const Codes* codes, const Records* records, int steps, int groups) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int word = index % kStepWords, column = index / kStepWords % kTile;
  const int step = index / (kStepWords * kTile);
  if (step >= steps) return;

  const Matrix tile = Matrix{codes, records, steps, groups}.from_tile(blockIdx.y);
  ScalarReader reader;
  reader.fetch(tile.records + step / tile.group_steps(), column);
  const u32 eight = reinterpret_cast<const u32*>(tile.codes)[index];
  const i64 row = blockIdx.y * kTile + column;
  out[(row * steps + step) * kStepWords + word] = decode(eight, reader.record(column));
}
