// The part of prefill that goes chunk after chunk, with V's convolution and the gated norm.
//
// A block takes one value head of a sequence, with two teams of scanners and one of porters. When
// heads are too few to fill the card, a cluster of two blocks takes each, with half the scanners.
#include "porter.cuh"
#include "scanner.cuh"

// The grid is (value head x block of its cluster, sequence from `first` on). Strides are in values.
extern "C" __global__ void __launch_bounds__(3 * kTeam, 1) scan(
    uint4* lines, float2* decays, int rows, const uint4* qkv, int qkv_stride, uint4* rings,
    const float* taps, uint4* out, const uint4* z, int z_stride,
    float* memories, const float4* gains, float eps,
    const int* offsets, const int* slots, const int* starts, int first) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Sequence sequence(offsets, slots, starts, first + blockIdx.y);
  const int split = gridDim.x / kValueHeads, head = blockIdx.x / split, half = blockIdx.x % split;
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(2 * kTeam);  // a porter arrives for V, and in `hand_over`
    shared.scanned[threadIdx.x].init(2 * kTeam / split);
    if (threadIdx.x < 2) shared.traded[threadIdx.x].init(kChunk / 4);
    fence_async_proxy();
  }
  if (split > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
  await_previous_kernel();
  if (sequence.count == 0) return;

  const History history = {qkv, qkv_stride / 8, rings, sequence};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // now known to be uniform
  if (warp < 2 * kTeam / kWarp) {
    grow_registers<208>();
    if (split > 1 && warp / 4 != half) return;
    const int channel = (2 * kKeyHeads + head) * kHeadWidth + 16 * warp;
    float* own = memories + (i64(sequence.slot) * kValueHeads + head) * kHeadWidth * kHeadWidth;
    Scanner{shared, warp, {history, taps, channel}}.run(sequence, own);
  } else {
    shrink_registers<88>();
    const Prepared prepared = {lines, decays, rows};
    const Output output = {out, z, z_stride / 8, gains, eps};
    const u32 thread = threadIdx.x % kTeam;
    if (split > 1) Porter<2>{shared, prepared, history, output, head, half, thread}.run();
    else Porter<1>{shared, prepared, history, output, head, 0, thread}.run();
  }
}
