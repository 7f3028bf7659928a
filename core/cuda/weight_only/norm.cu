// The norm as a launch of its own, with a block for each row.
#include "weight_only/norm.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS) norm_rows(
    uint4* out, const uint4* x, int x_stride, const float4* gains, float eps) {
  using RowNorm = Norm<ROW_INPUTS, 1, ROW_THREADS>;
  __shared__ RowNorm::Scratch scratch;
  const i64 row = blockIdx.x;
  admit_next_kernel();
  const RowNorm norm(gains);
  await_previous_kernel();
  uint4* normed = out + row * (ROW_INPUTS / kPieceInputs);
  auto store = [&](int, int piece, uint4 values) { normed[piece] = values; };
  norm.run(x + row * (x_stride / kPieceInputs), 0, 1, eps, scratch, store);
}
