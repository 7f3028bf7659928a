// Applies the kept updates of one value head, when no call of `verify` follows to do it.
#include "updates.cuh"

// The grid is (value head, sequence).
extern "C" __global__ void __launch_bounds__(kWarps * kWarp, RESIDENT) commit(
    float4* states, float4* keys, float4* values, float* decays, const int* all_kept,
    const int* slots) {
  __shared__ KeptUpdates copy;
  await_previous_kernel();  // It may be the one that counts what is kept.
  admit_next_kernel();
  const int head = blockIdx.x, sequence = blockIdx.y, kept = all_kept[sequence];
  const i64 slot = slots[sequence];
  if (slot < 0 || !kept) return;

  const Fold fold(copy, {keys, values, decays, sequence, head}, kept);
  State state(states + (slot * kValueHeads + head) * kHeadWidth * kRowQuads, false);
  await_copies();
  __syncthreads();
  Band band;
  fold(band, state);
}
