// Rounding one row of x to FP8, after its norm if it has one, as the records' `round_inputs` do.
#pragma once
#include "layout.cuh"
#include "pieces.cuh"

enum class Scaling { kStatic, kByToken, kByBlock };
constexpr Scaling kScaling = Scaling::SCALING;

struct RowSettings {
  const float4* gains;  // with the offset added
  float eps;
  const float* static_scale;
};

// A team of threads holds the row in registers, eight values at a time. It uses barrier 1.
template <int INPUTS, bool NORMED, int THREADS>
class RowQuantizer {
  static constexpr int kStepEights = kStepInputs / 8;
  static constexpr int kPadded = divide_up(INPUTS, kStepInputs) * kStepEights;
  static constexpr int kPassSteps = THREADS / kStepEights;  // with eight values for each thread
  static constexpr int kOwn = divide_up(kPadded, THREADS);
  static constexpr float kLargest = 448, kLeastDynamicScale = 0x1p-100f;

  Eight gains[NORMED ? kOwn : 1] = {};
  uint4 values[kOwn];
  float eps, static_scale, inverse_rms;

 public:
  // Unaligned, the compiler's wide loads would take in a neighbour that is being written.
  struct Scratch {
    alignas(16) float squares[THREADS / kWarp];
    alignas(16) float peaks[THREADS / kWarp];
  };

  // It reads only weights, so it can come before the wait for the previous kernel.
  explicit RowQuantizer(const RowSettings& settings) : eps(settings.eps) {
    if (kScaling == Scaling::kStatic) static_scale = *settings.static_scale;
#pragma unroll
    for (int nth = 0; nth < kOwn; ++nth)
      if (NORMED && exists(nth)) load_eight(gains[nth], settings.gains + 2 * index(nth));
  }

  // Calls store(step, place of eight values within it, their codes, their scale) for the steps from
  // `first` to `end`. Without x, the row is zeros.
  template <class Store>
  void run(const uint4* x, int first, int end, Scratch& scratch, Store store) {
#pragma unroll
    for (int nth = 0; nth < kOwn; ++nth) values[nth] = x && exists(nth) ? x[index(nth)] : uint4{};
    if (NORMED) inverse_rms = rsqrtf(sum_of_squares(scratch) * (1.f / INPUTS) + eps);
    float scale = kScaling == Scaling::kByToken ? scale_for(row_peak(scratch)) : static_scale;
#pragma unroll
    for (int nth = 0; nth < kOwn; ++nth) {
      if (nth * kPassSteps >= end || (nth + 1) * kPassSteps <= first) continue;
      Eight wide;
      normed(wide, nth);
      if (kScaling == Scaling::kByBlock) scale = scale_for(largest<kStepEights>(peak_of(wide)));
      if (const int step = index(nth) / kStepEights; first <= step && step < end)
        store(step, index(nth) % kStepEights, encode(wide, scale), scale);
    }
  }

 private:
  static u32 index(int nth) { return nth * THREADS + threadIdx.x; }
  static bool exists(int nth) {
    return (nth + 1) * THREADS * 8 <= INPUTS || index(nth) * 8 < INPUTS;
  }

  void normed(Eight& wide, int nth) const {
    unpack(wide, values[nth]);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (NORMED) wide[i] = wide[i] * inverse_rms * gains[nth][i];
  }

  float sum_of_squares(Scratch& scratch) const {
    float own = 0, total = 0;
#pragma unroll
    for (int nth = 0; nth < kOwn; ++nth) {
      Eight wide;
      unpack(wide, values[nth]);
      for (float value : wide) own += value * value;
    }
    own = warp_sum(own);
    if (threadIdx.x % kWarp == 0) scratch.squares[threadIdx.x / kWarp] = own;
    sync_some(1, THREADS);
    for (float part : scratch.squares) total += part;
    return total;
  }

  float row_peak(Scratch& scratch) const {
    float peak = 0;
#pragma unroll
    for (int nth = 0; nth < kOwn; ++nth) {
      Eight wide;
      normed(wide, nth);
      peak = fmaxf(peak, peak_of(wide));
    }
    peak = largest<kWarp>(peak);
    if (threadIdx.x % kWarp == 0) scratch.peaks[threadIdx.x / kWarp] = peak;
    sync_some(1, THREADS);
    for (float part : scratch.peaks) peak = fmaxf(peak, part);
    return peak;
  }

  // A NaN is passed over here, and becomes the code for NaN later.
  static float peak_of(const Eight& wide) {
    float peak = 0;
    for (float value : wide) peak = fmaxf(peak, fabsf(value));
    return peak;
  }

  template <int LANES>
  static float largest(float own) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
      own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
    return own;
  }

  // A product with the reciprocal, corrected by its remainder, rounds as a division does and has no
  // slow path to branch to.
  static float divide(float value, float by, float reciprocal) {
    const float rough = value * reciprocal;
    return fmaf(fmaf(rough, -by, value), reciprocal, rough);
  }

  static float scale_for(float peak) {
    return fmaxf(kLeastDynamicScale, divide(fminf(peak, 0x1.fep127f), kLargest, 1 / kLargest));
  }

  // A static scale may be 0, which gives zeros, or so small that values saturate.
  static uint2 encode(const Eight& wide, float scale) {
    const float reciprocal = kScaling != Scaling::kStatic || scale > 0 ? __frcp_rn(scale) : 0;
    auto quotient = [&](float value) {
      if (kScaling == Scaling::kStatic)  // The lesser magnitude, with the value's sign.
        asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(kLargest * scale));
      return divide(value, scale, reciprocal);
    };
    u16 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pairs[i]) : "f"(quotient(wide[2 * i + 1])), "f"(quotient(wide[2 * i])));
    }
    return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
  }
};
