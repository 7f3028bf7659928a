// A GEMM of 16-bit activations with weights that stay packed until they are in registers.
// layout.cuh says what a format must provide, and block.cuh what the tactic's macros mean.
#pragma once
#include "weight_only/consumer.cuh"
#include "weight_only/producer.cuh"

constexpr int kThreads = kConsumers + kProducers;

// Where 128 sums would not fit an even share of the registers, the producers give theirs up.
constexpr int kEvenRegisters = 65536 / kThreads / 8 * 8, kProducerRegisters = 72;
constexpr int kConsumerRegisters =
    (kEvenRegisters * kThreads - kProducerRegisters * kProducers) / kConsumers / 8 * 8;
constexpr bool kMovesRegisters =
    kWgmma && kResident == 1 && kEvenRegisters <= 168 && kWarpTiles * kTokens / 2 >= 128;

extern "C" __global__ void __launch_bounds__(kThreads, kResident) gemm(
    const Slab* weights, const float* row_scales, int tiles, int inputs,
    const uint4* x, int x_stride, int tokens, const float4* gains, float eps,
    u16* out, int width, int swiglu, const float4* bias, float alpha,
    const u16* residual, int residual_stride) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kProducers);
    shared.empty[threadIdx.x].init(kConsumers);
    if (__CUDA_ARCH__ >= 900) fence_async_proxy();
  }
  __syncthreads();

  const Operands given = {
      weights, row_scales, tiles, inputs, x, x_stride / kPieceInputs, tokens, gains, eps};
  const Work work(given);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // now known to be uniform
  if (warp < kConsumers / kWarp) {
    if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
    Consumer(shared, given, work, warp)
        .run({out, width, swiglu != 0, bias, alpha, residual, residual_stride});
  } else {
    if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
    Producer{shared, given, work, warp - kConsumers / kWarp}.run();
  }
}
