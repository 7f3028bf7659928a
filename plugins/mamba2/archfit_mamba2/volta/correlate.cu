// C B' of every chunk at once, which all heads of a group share.
// Grid: (chunk, group, sequence from `first` on).
#include "layer.cuh"

extern "C" __global__ void __launch_bounds__(kSquareThreads)
correlate(float4* products, const uint4* convolved, int rows, const int* offsets, int first) {
  __shared__ Square b[kStateSquares], c[kStateSquares];

  const int group = blockIdx.y;
  const Tokens chunk = Tokens::of_sequence(offsets, first + blockIdx.z).chunk(blockIdx.x);
  if (chunk.count <= 0) return;

  GroupInputs fetched;
  fetched.fetch(convolved, chunk, group);
  fetched.b.store(b);
  fetched.c.store(c);
  __syncthreads();

  SquareSums sums;
#pragma unroll
  for (int i = 0; i < kStateSquares; ++i) sums.add_a_bt(c[i], b[i]);
  Eight values;
  sums.read(values);
  const Place own = Place::in_product();
  if (own.row < chunk.count) store_eight(products + product_index(group, rows, chunk, own), values);
}
