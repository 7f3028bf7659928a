// The part of prefill that runs chunk by chunk, with V's convolution and the gated norm.
//
// A block takes one value head of a sequence, with two consumer warpgroups and one producer
// warpgroup. When heads are too few to fill the GPU, a cluster of two blocks takes each head, and
// each block runs one of the consumers.
#include "producer.cuh"
#include "consumer.cuh"

// The grid is (value head x block of its cluster, sequence from `first` on). Strides are in values.
extern "C" __global__ void __launch_bounds__(3 * kWarpgroup, 1) scan(
    uint4* lines, float2* decays, int rows, const uint4* qkv, int qkv_stride, uint4* conv_states,
    const float* taps, uint4* out, const uint4* z, int z_stride,
    float* states, const float4* gains, float eps,
    const int* offsets, const int* slots, const int* starts, int first) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Sequence sequence(offsets, slots, starts, first + blockIdx.y);
  const int split = gridDim.x / kValueHeads, head = blockIdx.x / split, half = blockIdx.x % split;
  if (threadIdx.x < kStages) {
    // A producer thread arrives for V, and again in `publish`.
    shared.full[threadIdx.x].init(2 * kWarpgroup);
    shared.scanned[threadIdx.x].init(2 * kWarpgroup / split);
    if (threadIdx.x < 2) shared.exchanged[threadIdx.x].init(kChunk / 4);
    fence_async_proxy();
  }
  if (split > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
  await_previous_kernel();
  if (sequence.count == 0) return;

  const ConvInputs conv_inputs = {qkv, qkv_stride / 8, conv_states, sequence};
  // The shuffle shows the compiler that this is warp-uniform.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp < 2 * kWarpgroup / kWarp) {
    grow_registers<208>();
    if (split > 1 && warp / 4 != half) return;
    const int channel = (2 * kKeyHeads + head) * kHeadWidth + 16 * warp;
    float* own = states + (i64(sequence.slot) * kValueHeads + head) * kHeadWidth * kHeadWidth;
    Consumer{shared, warp, {conv_inputs, taps, channel}}.run(sequence, own);
  } else {
    shrink_registers<88>();
    const Prepared prepared = {lines, decays, rows};
    const Output output = {out, z, z_stride / 8, gains, eps};
    const u32 thread = threadIdx.x % kWarpgroup;
    if (split > 1) Producer<2>{shared, prepared, conv_inputs, output, head, half, thread}.run();
    else Producer<1>{shared, prepared, conv_inputs, output, head, 0, thread}.run();
  }
}
