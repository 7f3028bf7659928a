// A GEMM of up to 64 rows with a 16-bit weight in its stored layout, bound by reading the weight.
#include "consumer.cuh"
#include "producer.cuh"

// Sizes and strides are in values.
extern "C" __global__ void __launch_bounds__(2 * kWarpgroup, kTokens > 32 ? 2 : 3) gemm(
    const uint4* weight, int outputs, int inputs, const uint4* x, int x_stride, int tokens,
    u16* out, const float4* bias, float alpha,
    const u16* residual, int residual_stride) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(kWarpgroup);
    shared.empty[threadIdx.x].init(kWarpgroup);
  }
  __syncthreads();

  const Work work(inputs / 8);
  // The shuffle shows the compiler that this branch is warp-uniform.
  if (__shfl_sync(kAllLanes, threadIdx.x, 0) < kWarpgroup) {
    const int width = kSwiglu ? outputs / 2 : outputs;
    const Epilogue epilogue = {out, width, kSwiglu, bias, alpha, residual, residual_stride};
    Consumer{shared, work, epilogue, tokens}.run();
  } else {
    const Operands operands = {weight, x, outputs, inputs / 8, tokens, x_stride / 8};
    Producer{shared, operands, work, threadIdx.x - kWarpgroup}.run();
  }
}
