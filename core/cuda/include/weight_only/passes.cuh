// The kernels around the GEMM: the norm of many rows, and the two that frame a cuBLAS product.
#pragma once
#include "weight_only/epilogue.cuh"
#include "weight_only/norm.cuh"

constexpr int kPassThreads = PASS_THREADS;

// A block for each row.
extern "C" __global__ void __launch_bounds__(kPassThreads) norm_rows(
    uint4* out, const uint4* x, int x_stride, int inputs, const float4* gains, float eps) {
  __shared__ float scratch[1][kPassThreads / kWarp];
  const Norm norm = {gains, eps};
  const uint4* const row[] = {x + i64(blockIdx.x) * (x_stride / kPieceInputs)};
  const int pieces = inputs / kPieceInputs;
  admit_next_kernel();
  await_previous_kernel();
  float scale[1];
  norm.measure<1, kPassThreads>(scale, row, inputs, threadIdx.x, scratch);
#pragma unroll 3
  for (int piece = threadIdx.x; piece < pieces; piece += kPassThreads)
    out[i64(blockIdx.x) * pieces + piece] = norm.apply(row[0], piece, scale[0]);
}

// The weight as 16-bit values [tiles * 16, inputs], in the packed order of rows. A warp takes a
// chunk, and turns it in shared memory so that it writes whole lines.
extern "C" __global__ void __launch_bounds__(kPassThreads) expand(
    uint4* out, const Chunk* weights, const float* row_scales, int inputs) {
  __shared__ uint4 turned[kPassThreads / kWarp][kTileRows][kChunkPieces + 1];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int chunks = divide_up(inputs, kChunkInputs), pieces = inputs / kPieceInputs;
  const int chunk = blockIdx.x % divide_up(chunks, kPassThreads / kWarp) * (kPassThreads / kWarp) + warp;
  const i64 tile = blockIdx.x / divide_up(chunks, kPassThreads / kWarp);
  if (chunk >= chunks) return;

  const auto fragment = weights[tile * chunks + chunk].share(lane);
  const float* own_scales = row_scales + tile * kTileRows + lane / 4;
  const float scales[] = {own_scales[0], own_scales[8]};
#pragma unroll
  for (int step = 0; step < kChunkSteps; ++step) {
    u32 a[4];
    fragment.decode(step, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 wide = Value::unpack(a[i]);
      u32* piece = reinterpret_cast<u32*>(&turned[warp][i % 2 * 8 + lane / 4][2 * step + i / 2]);
      piece[lane % 4] = Value::pack(wide.x * scales[i % 2], wide.y * scales[i % 2]);
    }
  }
  __syncwarp();
  const int piece = chunk * kChunkPieces + lane % kChunkPieces;
#pragma unroll
  for (int first = 0; first < kTileRows; first += kWarp / kChunkPieces) {
    const int row = first + lane / kChunkPieces;
    if (piece < pieces) out[(tile * kTileRows + row) * pieces + piece] = turned[warp][row][lane % kChunkPieces];
  }
}

// The epilogue of a 16-bit product [rows, outputs], on a grid of (rows, blocks of 8 outputs a thread).
extern "C" __global__ void __launch_bounds__(kPassThreads) finish(
    const uint4* product, int outputs, u16* out, int width, int swiglu, const float4* bias,
    float alpha, const u16* residual, int residual_stride) {
  const Epilogue epilogue = {out, width, swiglu != 0, bias, alpha, residual, residual_stride};
  const int token = blockIdx.x, output = (blockIdx.y * kPassThreads + threadIdx.x) * 8;
  if (output >= outputs) return;
  const uint4 y = product[(i64(token) * outputs + output) / 8];
  const uint2 fetched[] = {epilogue.fetch(token, output), epilogue.fetch(token, output + 4)};
  auto widen = [](u32 first, u32 second) {
    const float2 low = Value::unpack(first), high = Value::unpack(second);
    return float4{low.x, low.y, high.x, high.y};
  };
  epilogue.finish(token, output, widen(y.x, y.y), fetched[0]);
  epilogue.finish(token, output + 4, widen(y.z, y.w), fetched[1]);
}
