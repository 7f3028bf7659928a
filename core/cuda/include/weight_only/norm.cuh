// RMS norm of a few rows by a team of threads, each holding every so many pieces in registers.
#pragma once
#include "weight_only/layout.cuh"

template <int INPUTS, int ROWS, int THREADS>
class Norm {
  static constexpr int kPieces = INPUTS / kPieceInputs, kOwn = divide_up(kPieces, THREADS);

  float4 gains[kOwn][2];

  static int piece(int nth) { return nth * THREADS + threadIdx.x; }
  static bool exists(int nth) { return (nth + 1) * THREADS <= kPieces || piece(nth) < kPieces; }

 public:
  using Scratch = float[ROWS][THREADS / kWarp];

  // The gains have the offset added. They are weights, so this can come before the wait.
  explicit Norm(const float4* all_gains) {
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i)
      gains[i / 2][i % 2] = exists(i / 2) ? all_gains[2 * piece(i / 2) + i % 2] : float4{};
  }

  // Calls store(row, piece, values) for ROWS rows, of which x has `rows`. The team uses barrier 1.
  template <class Store>
  void run(const uint4* x, int stride, int rows, float eps, Scratch& scratch, Store store) const {
    uint4 values[ROWS][kOwn];
#pragma unroll
    for (int i = 0; i < ROWS * kOwn; ++i) {
      const int row = i / kOwn, nth = i % kOwn;
      values[row][nth] = row < rows && exists(nth) ? x[i64(row) * stride + piece(nth)] : uint4{};
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float sum = 0;
      for (const uint4& own : values[row])
        sum += square(own.x) + square(own.y) + square(own.z) + square(own.w);
      sum = warp_sum(sum);
      if (threadIdx.x % kWarp == 0) scratch[row][threadIdx.x / kWarp] = sum;
    }
    sync_some(1, THREADS);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float sum = 0;
      for (float part : scratch[row]) sum += part;
      const float scale = rsqrtf(sum * (1.f / INPUTS) + eps);
#pragma unroll
      for (int nth = 0; nth < kOwn; ++nth) {
        const uint4 own = values[row][nth];
        const float4 low = gains[nth][0], high = gains[nth][1];
        const uint4 normed = {
            apply(own.x, scale, low.x, low.y), apply(own.y, scale, low.z, low.w),
            apply(own.z, scale, high.x, high.y), apply(own.w, scale, high.z, high.w)};
        if (exists(nth)) store(row, piece(nth), normed);
      }
    }
  }

 private:
  static float square(u32 pair) {
    const float2 wide = Value::unpack(pair);
    return wide.x * wide.x + wide.y * wide.y;
  }

  static u32 apply(u32 pair, float scale, float first_gain, float second_gain) {
    const float2 wide = Value::unpack(pair);
    return Value::pack(wide.x * scale * first_gain, wide.y * scale * second_gain);
  }
};
