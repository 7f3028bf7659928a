// Up to 64 rows times a 16-bit weight as it is stored, in the time that reading it takes.
#include "consumer.cuh"
#include "producer.cuh"

// Sizes and strides are in values.
extern "C" __global__ void __launch_bounds__(2 * kTeam, kTokens > 32 ? 2 : 3) gemm(
    const uint4* weight, int outputs, int inputs, const uint4* x, int x_stride, int tokens,
    u16* out, const float4* bias, float alpha,
    const u16* residual, int residual_stride) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kTeam);
    shared.empty[threadIdx.x].init(kTeam);
  }
  __syncthreads();

  const Work work(inputs / 8);
  if (__shfl_sync(kAllLanes, threadIdx.x, 0) < kTeam) {  // which is then known to be uniform
    const int width = kSwiglu ? outputs / 2 : outputs;
    const Epilogue epilogue = {out, width, kSwiglu, bias, alpha, residual, residual_stride};
    Consumer{shared, work, epilogue, tokens}.run();
  } else {
    const Operands given = {weight, x, outputs, inputs / 8, tokens, x_stride / 8};
    Producer{shared, given, work, threadIdx.x - kTeam}.run();
  }
}
