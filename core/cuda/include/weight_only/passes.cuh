// The two kernels that frame a cuBLAS product.
#pragma once
#include "weight_only/epilogue.cuh"
#include "weight_only/layout.cuh"

constexpr int kPassThreads = PASS_THREADS;

// The weight as 16-bit values [tiles * 16, inputs], in the packed order of rows. A warp takes a
// chunk, and turns it in shared memory so that it writes whole lines.
extern "C" __global__ void __launch_bounds__(kPassThreads) expand(
    uint4* out, const Slab* weights, const float* row_scales, int inputs) {
  constexpr int kWarps = kPassThreads / kWarp;
  __shared__ uint4 turned[kWarps][kTileRows][kChunkPieces + 1];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int chunks = divide_up(inputs, kChunkInputs), pieces = inputs / kPieceInputs;
  const int tile_blocks = divide_up(chunks, kWarps);
  const int chunk = blockIdx.x % tile_blocks * kWarps + warp;
  const i64 tile = blockIdx.x / tile_blocks;
  if (chunk >= chunks) return;

  const Slab& slab = weights[tile * divide_up(inputs, kSlabInputs) + chunk / kSlabChunks];
  const auto share = slab.share(chunk % kSlabChunks, lane);
  const float* own_scales = row_scales + tile * kTileRows + lane / 4;
  const float scales[] = {own_scales[0], own_scales[8]};
#pragma unroll
  for (int step = 0; step < kChunkSteps; ++step) {
    u32 a[4];
    share.decode(step, a);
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
    if (piece < pieces)
      out[(tile * kTileRows + row) * pieces + piece] = turned[warp][row][lane % kChunkPieces];
  }
}

template <bool REGULAR>
inline void finish_piece(const Epilogue& epilogue, int token, int output, uint4 piece) {
  const u32 pairs[] = {piece.x, piece.y, piece.z, piece.w};
  uint2 residuals[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    residuals[i] = epilogue.fetch<REGULAR>(token, output + 4 * i, epilogue.has(output + 4 * i));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 low = Value::unpack(pairs[2 * i]), high = Value::unpack(pairs[2 * i + 1]);
    epilogue.finish<REGULAR>(token, output + 4 * i, epilogue.has(output + 4 * i),
                             {low.x, low.y, high.x, high.y}, residuals[i]);
  }
}

// The epilogue of a 16-bit product [tokens, outputs]. The grid is (tokens, blocks along a row).
extern "C" __global__ void __launch_bounds__(kPassThreads) finish(
    const uint4* product, int outputs, u16* out, int width, int swiglu, const float4* bias,
    float alpha, const u16* residual, int residual_stride) {
  const Epilogue epilogue = {out, width, swiglu != 0, bias, alpha, residual, residual_stride};
  const int token = blockIdx.x, output = (blockIdx.y * kPassThreads + threadIdx.x) * 8;
  if (output >= outputs) return;
  const uint4 piece = product[(i64(token) * outputs + output) / 8];
  if (epilogue.is_regular()) finish_piece<true>(epilogue, token, output, piece);
  else finish_piece<false>(epilogue, token, output, piece);
}
