// The dense GEMM for few rows, in passes of PASS_ROWS.
#include "qpn/product.cuh"

// More rows need more registers, and so do sums that are scaled after each step.
constexpr int kResident = PASS_ROWS <= (Decoder::kScalesSums ? 8 : 16) ? 2 : 1;

// out [rows, outputs] from x [rows, steps * 32]. A block is one pass, with a warp for each part.
// Blocks of the same tile are neighbours, so that all but the first find it in the L2 cache.
PASS_KERNEL(kResident) gemm(u16* out, const u16* x, int rows, int outputs, MATRIX_PARAMETERS) {
  const Matrix matrix = MATRIX;
  const int passes = divide_up(rows, PASS_ROWS), warp = this_warp(), parts = blockDim.x / kWarp;
  const int tile = blockIdx.x / passes, first = blockIdx.x % passes * PASS_ROWS;
  const int count = min(PASS_ROWS, rows - first);

  const Rows<PASS_ROWS> own(x, steps, count, [=](int row) { return first + row; });
  store_partial(multiply<Decoder::Reader>(matrix, tile, own, warp, parts), warp, count);
  __syncthreads();

  for (int i = threadIdx.x; i < count * kPairs; i += blockDim.x) {
    const int row = i / kPairs, pair = i % kPairs, column = tile * kTile + 2 * pair;
    const u32 both = matrix.outputs(tile, pair, add_up(0, parts, count, row, pair));
    u16* to = out + i64(first + row) * outputs + column;
    if (column < outputs) to[0] = both;
    if (column + 1 < outputs) to[1] = both >> 16;
  }
}
