// Fast approximations that take one special-function instruction, from sm_75 on. Subnormals are
// flushed to zero.
#pragma once

constexpr float kLog2E = 1.442695041f;

inline float two_to(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The error is absolute, not relative: at most 2^-12 of x.
inline float silu(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x / 2));
  return x / 2 * tanh + x / 2;
}

// This takes two special-function instructions, and keeps the relative error small.
inline float sigmoid(float x) { return __fdividef(1, 1 + two_to(-kLog2E * x)); }
