// The last step of a mixture of experts whose routes were multiplied in groups.
#include "ptx.cuh"

using Value = VALUE;

// out[token] is the weighted sum of its routes' outputs, by rank. Widths are in pieces of eight
// values, and the grid is (tokens, blocks along a row).
extern "C" __global__ void __launch_bounds__(THREADS, 4) combine(
    uint4* out, int width, const uint4* outputs, int outputs_width,
    const int* ids, const float* shares, int experts) {
  constexpr int kTopK = TOP_K, kAtOnce = kTopK < 16 ? kTopK : 16;
  const int piece = blockIdx.y * THREADS + threadIdx.x;
  const i64 first = i64(blockIdx.x) * kTopK;
  if (piece >= width) return;
  float sums[8] = {};
#pragma unroll 1
  for (int rank = 0; rank < kTopK; rank += kAtOnce) {
    bool is_valid[kAtOnce];
    float weights[kAtOnce];
    // These are safe to read before the wait, since the previous kernel does not write them.
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const i64 route = first + min(rank + i, kTopK - 1);
      is_valid[i] = u32(ids[route]) < experts && rank + i < kTopK;
      weights[i] = shares[route];
    }
    await_previous_kernel();
    admit_next_kernel();
    uint4 values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      values[i] = is_valid[i] ? outputs[(first + rank + i) * outputs_width + piece] : uint4{};
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const u32 pairs[] = {values[i / 4].x, values[i / 4].y, values[i / 4].z, values[i / 4].w};
      const float2 wide = Value::unpack(pairs[i % 4]);
      const float share = is_valid[i / 4] ? weights[i / 4] : 0;
      sums[i % 4 * 2] = fmaf(wide.x, share, sums[i % 4 * 2]);
      sums[i % 4 * 2 + 1] = fmaf(wide.y, share, sums[i % 4 * 2 + 1]);
    }
  }
  out[i64(blockIdx.x) * width + piece] = {
      Value::pack(sums[0], sums[1]), Value::pack(sums[2], sums[3]),
      Value::pack(sums[4], sums[5]), Value::pack(sums[6], sums[7])};
}
