// The norm and the rotation of a head of q or k, by one warp.
#pragma once
#include "layer.cuh"

constexpr bool kNorms = NORMS;
constexpr int kPairs = PAIRS;  // that are rotated
constexpr int kOwn = kWidth / kWarp, kTurned = divide_up(2 * kPairs, kWarp);  // values of a lane

// All that does not depend on the head's values, so that it can be made before the wait.
class Intake {
  float own[kOwn], other[kOwn];  // the factors of a value and of its partner
  float eps;

  static int partner_of(int d) { return d < kPairs ? d + kPairs : d < 2 * kPairs ? d - kPairs : d; }

 public:
  static int index(int i) { return i * kWarp + threadIdx.x % kWarp; }

  // The gains have their offset added.
  Intake(const float* gains, float eps, const float* frequencies, int position) : eps(eps) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int d = index(i);
      own[i] = kNorms ? gains[d] : 1;
      if (i >= kTurned) continue;
      const float frequency = d < 2 * kPairs ? frequencies[d < kPairs ? d : d - kPairs] : 0;
      // The fast sine is exact only within a turn. 2 pi is given as the sum of two floats.
      float angle = __fmul_rn(position, frequency);
      const float turns = rintf(angle * 0.159154937f);
      angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
      own[i] *= __cosf(angle);
      other[i] = (kNorms ? gains[partner_of(d)] : 1) * __sinf(d < kPairs ? -angle : angle);
    }
  }

  void operator()(u16 (&result)[kOwn], const u16* head) const {
    float y[kOwn], squares = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float x = widen(__ldcg(head + index(i)));
      squares += x * x;
      y[i] = x * own[i];
      if (i < kTurned) y[i] += widen(__ldcg(head + partner_of(index(i)))) * other[i];
    }
    const float scale = kNorms ? inverse_root(warp_sum(squares) * (1.f / kWidth) + eps) : 1;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) result[i] = narrow(y[i] * scale);
  }
};
