// From float32 sums to the result: the bias, and then SwiGLU or alpha and the residual.
#pragma once
#include "ptx.cuh"

inline void operator+=(float4& sum, float4 more) {
  sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

struct Epilogue {
  u16* out;            // [rows, width]
  int width;
  bool swiglu;
  const float4* bias;  // in the packed order; or null
  float alpha;
  const u16* residual;  // or null
  int residual_stride;

  // What `finish` adds to these four outputs. Apart from it, so that the load can start early.
  uint2 fetch(int token, int output) const {
    if (!residual || output >= width) return {};
    const u16* from = residual + i64(token) * residual_stride + output;
    if (output + 4 <= width && i64(from) % 8 == 0) return *reinterpret_cast<const uint2*>(from);
    auto one = [&](int i) -> u32 { return output + i < width ? from[i] : 0; };
    return {one(0) | one(1) << 16, one(2) | one(3) << 16};
  }

  // The sums of four packed rows, from `output` on.
  void finish(int token, int output, float4 y, uint2 fetched) const {
    const int column = swiglu ? output / 2 : output;
    if (column >= width) return;
    if (bias) y += bias[output / 4];
    u16* to = out + i64(token) * width + column;
    if (swiglu) return store(to, column, Value::pack(silu(y.x) * y.y, silu(y.z) * y.w));
    const float2 low = Value::unpack(fetched.x), high = Value::unpack(fetched.y);
    const uint2 four = {Value::pack(alpha * y.x + low.x, alpha * y.y + low.y),
                        Value::pack(alpha * y.z + high.x, alpha * y.w + high.y)};
    if (width % 4 == 0) {
      *reinterpret_cast<uint2*>(to) = four;
    } else {
      store(to, column, four.x);
      if (column + 2 < width) store(to + 2, column + 2, four.y);
    }
  }

 private:
  static float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

  void store(u16* to, int column, u32 pair) const {
    if (width % 2 == 0) {
      *reinterpret_cast<u32*>(to) = pair;
    } else {
      to[0] = pair;
      if (column + 1 < width) to[1] = pair >> 16;
    }
  }
};
