// The activations that core.ops.Activation defines. ACTIVATION names one of them.
#pragma once

// Returns x * sigmoid(t), given t times -log2(e). Subnormals are flushed, since the steps that keep
// them would double the work.
inline float times_sigmoid(float x, float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return x * exponent;
}

constexpr float kToExponent = -1.442695041f;

// Unlike fminf and fmaxf, these keep a NaN.
inline float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
inline float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

inline float silu(float gate, float up) { return times_sigmoid(gate, gate * kToExponent) * up; }

// (1 + tanh(t)) / 2 is sigmoid(2t).
inline float gelu(float gate, float up) {
  constexpr float kLinear = 1.595769122f * kToExponent, kCubic = 0.044715f * kLinear;
  return times_sigmoid(gate, gate * (kLinear + kCubic * gate * gate)) * up;
}

inline float clamped(float gate, float up) {
  constexpr float kLimit = 7, kSlope = 1.702f;
  gate = at_most(gate, kLimit), up = at_least(at_most(up, kLimit), -kLimit);
  return times_sigmoid(gate, gate * (kSlope * kToExponent)) * (up + 1);
}

inline float relu2(float up) { return at_least(up, 0) * at_least(up, 0); }

// Activates one or two pairs of neighbouring rows: each a gate and its up, or else two ups.
#if GATED
inline u32 activate(float2 first, float2 second) {
  return Value::pack(ACTIVATION(first.x, first.y), ACTIVATION(second.x, second.y));
}
inline u16 activate(float2 pair) { return Value::pack(ACTIVATION(pair.x, pair.y), 0); }
#else
inline u32 activate(float2 pair) { return Value::pack(ACTIVATION(pair.x), ACTIVATION(pair.y)); }
inline uint2 activate(float2 first, float2 second) { return {activate(first), activate(second)}; }
#endif
