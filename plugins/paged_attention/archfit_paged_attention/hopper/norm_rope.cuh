// What happens to one head of q or k before attention, computed by one warp.
#pragma once
#include "layer.cuh"

constexpr bool kNorms = NORMS;
constexpr int kPairs = PAIRS;  // how many pairs of a head's values are rotated
constexpr float kRotaryScale = ROTARY_SCALE;
constexpr int kPerLane = kWidth / kWarp;  // how many of a head's values a lane holds
constexpr int kRotatedPerLane = divide_up(2 * kPairs, kWarp);
constexpr float kQueryGrowth = QUERY_GROWTH;
constexpr int kQueryPeriod = QUERY_PERIOD;

// What the queries of the token at `position` are multiplied by.
inline float query_factor(int position) {
  return kQueryGrowth != 0 ? 1 + kQueryGrowth * __logf(1 + position / kQueryPeriod) : 1;
}

// What an RMS norm multiplies a head by, given the sum of the squares of this lane's values.
inline float inverse_rms(float squares, float eps) {
  return inverse_root(warp_sum(squares) * (1.f / kWidth) + eps);
}

// The constructor computes everything that does not depend on the head's values. A kernel can
// therefore run it before it waits for the previous kernel, which produces those values.
class NormRope {
  // A result is a value times its `self_factor`, plus its rotary partner times `partner_factor`.
  float self_factor[kPerLane], partner_factor[kPerLane];
  float eps, factor;

  static int partner_of(int d) { return d < kPairs ? d + kPairs : d < 2 * kPairs ? d - kPairs : d; }

 public:
  static int index(int i) { return i * kWarp + threadIdx.x % kWarp; }

  // A lane's values of a head, and their rotary partners. Loading is a step of its own, so that a
  // warp can wait for several heads at once.
  struct Input {
    u16 self[kPerLane], partner[kPerLane];
  };

  static Input load(const u16* head) {
    Input input;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      input.self[i] = __ldcg(head + index(i));
      if (i < kRotatedPerLane) input.partner[i] = __ldcg(head + partner_of(index(i)));
    }
    return input;
  }

  NormRope() = default;

  // `gains` are the norm's weights, with the norm's offset already added. The whole result is
  // multiplied by `factor`.
  NormRope(const float* gains, float eps, const float* frequencies, int position, float factor = 1)
      : eps(eps), factor(factor) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int d = index(i);
      self_factor[i] = kNorms ? gains[d] : 1;
      if (i >= kRotatedPerLane) continue;
      const float frequency = d < 2 * kPairs ? frequencies[d < kPairs ? d : d - kPairs] : 0;
      // The fast sine and cosine are accurate only from -pi to pi, so whole turns are subtracted
      // first. For precision, 2 pi is written as the sum of two floats.
      float angle = __fmul_rn(position, frequency);
      const float turns = rintf(angle * 0.159154937f);
      angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
      const float stretch = d < 2 * kPairs ? kRotaryScale : 1;
      self_factor[i] *= stretch * __cosf(angle);
      partner_factor[i] =
          (kNorms ? gains[partner_of(d)] : 1) * stretch * __sinf(d < kPairs ? -angle : angle);
    }
  }

  void operator()(float (&y)[kPerLane], const Input& input) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float x = widen(input.self[i]);
      squares += x * x;
      y[i] = x * self_factor[i];
      if (i < kRotatedPerLane) y[i] += widen(input.partner[i]) * partner_factor[i];
    }
    const float scale = kNorms ? factor * inverse_rms(squares, eps) : factor;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) y[i] *= scale;
  }
};

// Multiplies every eight values of a head, which neighbouring lanes hold, by a Hadamard matrix.
inline void hadamard(float (&y)[kPerLane], float factor) {
  if constexpr (!HADAMARD) return;
#pragma unroll
  for (float& value : y) {
    value *= factor;
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, value, distance);
      value = threadIdx.x & distance ? other - value : other + value;
    }
  }
}
