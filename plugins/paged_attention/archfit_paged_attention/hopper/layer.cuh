// The layer's shape, and the format of its cache.
#pragma once
#include "approximate.cuh"
#include "ptx.cuh"

using Value = VALUE;

constexpr int kHeads = HEADS, kKvHeads = KV_HEADS, kGroup = kHeads / kKvHeads;
constexpr int kWidth = HEAD_WIDTH, kHeadPieces = kWidth / 8;  // a piece is 16 bytes
constexpr int kPage = 16;  // in tokens
constexpr int kWindow = WINDOW;  // in tokens, the new one included; 0 means that there is none
constexpr bool kSinks = SINKS;  // whether each head has a logit that joins its softmax

// The oldest position that the token at `position` attends to.
inline int window_start(int position) { return kWindow ? max(position + 1 - kWindow, 0) : 0; }

// A strided view of shape [rows, heads, width].
struct Heads {
  const u16* values;
  i64 row_stride, head_stride;

  const u16* at(int row, int head) const { return values + row * row_stride + head * head_stride; }
};

inline float widen(u16 value) { return Value::unpack(value).x; }
inline u16 narrow(float value) { return Value::pack(value, 0); }

// ---- The cache holds Values, or e4m3. ----

constexpr bool kFp8 = KV_FP8;
constexpr int kCachedPieces = kFp8 ? kHeadPieces / 2 : kHeadPieces;  // of one head of one token

// What the tensor cores multiply. One instruction turns two e4m3 values into float16, and none
// turns them into bfloat16.
#if KV_FP8
using Operand = Float16;
#else
using Operand = Value;
#endif

// A pair of a query's values as an Operand. In float16 they saturate, as the keys do.
inline u32 as_operand(u32 pair) {
  if constexpr (Operand::kIsBfloat16 == Value::kIsBfloat16) return pair;
  const auto clamp = [](float x) { return fminf(fmaxf(x, -65504), 65504); };
  return Operand::pack(clamp(Value::unpack(pair).x), clamp(Value::unpack(pair).y));
}

// The nearest e4m3 value, or the largest.
inline u8 to_e4m3(float value) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair;
}

inline u32 e4m3_to_float16(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}
