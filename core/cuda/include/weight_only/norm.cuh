// RMS norm of a row, by a team of threads that each take every so many pieces.
#pragma once
#include "weight_only/layout.cuh"

struct Norm {
  const float4* gains;  // with the offset added; null for no norm
  float eps;

  // 1 / rms for each of ROWS rows. The team meets at barrier 2, and `scratch` is theirs.
  template <int ROWS, int THREADS>
  void measure(float (&scales)[ROWS], const uint4* const (&rows)[ROWS], int inputs, int thread,
               float (&scratch)[ROWS][THREADS / kWarp]) const {
    constexpr int kAtOnce = ROWS < 4 ? 6 / ROWS : 1;  // loads in flight for each row
    const int pieces = inputs / kPieceInputs;
    float squares[ROWS] = {};
    for (int first = thread; first < pieces; first += kAtOnce * THREADS) {
      uint4 loaded[kAtOnce][ROWS];
#pragma unroll
      for (int i = 0; i < kAtOnce * ROWS; ++i) {
        const int piece = first + i / ROWS * THREADS;
        loaded[i / ROWS][i % ROWS] = piece < pieces ? rows[i % ROWS][piece] : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * ROWS; ++i) squares[i % ROWS] += square(loaded[i / ROWS][i % ROWS]);
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float sum = warp_sum(squares[row]);
      if (thread % kWarp == 0) scratch[row][thread / kWarp] = sum;
    }
    sync_some(2, THREADS);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float sum = 0;
      for (float part : scratch[row]) sum += part;
      scales[row] = rsqrtf(__fdividef(sum, inputs) + eps);
    }
  }

  uint4 apply(const uint4* row, int piece, float scale) const {
    auto pair = [&](u32 values, float first, float second) {
      const float2 wide = Value::unpack(values);
      return Value::pack(wide.x * scale * first, wide.y * scale * second);
    };
    const uint4 x = row[piece];
    const float4 low = gains[2 * piece], high = gains[2 * piece + 1];
    return {pair(x.x, low.x, low.y), pair(x.y, low.z, low.w),
            pair(x.z, high.x, high.y), pair(x.w, high.z, high.w)};
  }

 private:
  static float square(uint4 piece) {
    const u32 pairs[] = {piece.x, piece.y, piece.z, piece.w};
    float sum = 0;
    for (u32 pair : pairs) {
      const float2 wide = Value::unpack(pair);
      sum += wide.x * wide.x + wide.y * wide.y;
    }
    return sum;
  }
};
