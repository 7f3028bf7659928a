// The activations that core.ops.Activation defines. ACTIVATION names one of them.
//
// Each takes a pair of W13's outputs in float16: a gate and its up, or two ups if it has no gate.
// It returns their one or two values of the intermediate.
#pragma once
#include "ptx.cuh"

// Returns x * sigmoid(t).
inline float times_sigmoid(float x, float t) { return x / (1 + expf(-t)); }

// Unlike fminf and fmaxf, these keep a NaN.
inline float at_most(float x, float limit) { return x > limit ? limit : x; }
inline float at_least(float x, float limit) { return x < limit ? limit : x; }

inline u16 silu(u32 pair) {
  const float gate = Float16::unpack(pair).x;
  return Float16::multiply(Float16::pack(times_sigmoid(gate, gate), 0), pair >> 16);
}

// (1 + tanh(t)) / 2 is sigmoid(2t).
inline u16 gelu(u32 pair) {
  constexpr float kLinear = 1.595769122f, kCubic = 0.044715f * kLinear;
  const auto [gate, up] = Float16::unpack(pair);
  return Float16::pack(times_sigmoid(gate, gate * fmaf(gate * gate, kCubic, kLinear)) * up, 0);
}

inline u16 clamped(u32 pair) {
  constexpr float kLimit = 7, kSlope = 1.702f;
  const float2 wide = Float16::unpack(pair);
  const float gate = at_most(wide.x, kLimit), up = at_least(at_most(wide.y, kLimit), -kLimit);
  return Float16::pack(times_sigmoid(gate, kSlope * gate) * (up + 1), 0);
}

inline u32 relu2(u32 pair) {
  const float2 ups = Float16::unpack(pair);
  const float first = at_least(ups.x, 0), second = at_least(ups.y, 0);
  return Float16::pack(first * first, second * second);
}

using Activated = decltype(ACTIVATION(0));
