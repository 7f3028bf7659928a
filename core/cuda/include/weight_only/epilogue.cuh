// From float32 sums to the result: the bias, and then SwiGLU or alpha and the residual.
#pragma once
#include "ptx.cuh"

inline void operator+=(float4& sum, float4 more) {
  sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

// Works on quads: four neighbouring packed rows, from `output` on, for one token.
struct Epilogue {
  u16* out;  // [tokens, width]
  int width;
  bool swiglu;
  const float4* bias;  // in the packed order; or null
  float alpha;
  const u16* residual;  // or null
  int residual_stride;

  // Whether all quads are whole and aligned, and have no bias. These take no branch to finish.
  bool is_regular() const {
    return !bias && width % 4 == 0 && (!residual || (i64(residual) % 8 | residual_stride % 4) == 0);
  }

  bool has(int output) const { return output < (swiglu ? 2 * width : width); }

  // The quad's residual. Apart from `finish`, so that the load can start early.
  template <bool REGULAR>
  uint2 fetch(int token, int output, bool exists) const {
    const u16* from = residual + i64(token) * residual_stride + output;
    if (REGULAR) return residual && exists ? *reinterpret_cast<const uint2*>(from) : uint2{};
    auto one = [&](int i) -> u32 { return residual && exists && output + i < width ? from[i] : 0; };
    return {one(0) | one(1) << 16, one(2) | one(3) << 16};
  }

  template <bool REGULAR>
  void finish(int token, int output, bool exists, float4 y, uint2 fetched) const {
    if (!REGULAR && bias && exists) y += bias[output / 4];
    const int column = swiglu ? output / 2 : output;
    u16* to = out + i64(token) * width + column;
    const float2 low = Value::unpack(fetched.x), high = Value::unpack(fetched.y);
    const uint2 values =
        swiglu ? uint2{Value::pack(silu(y.x) * y.y, silu(y.z) * y.w)}
               : uint2{Value::pack(alpha * y.x + low.x, alpha * y.y + low.y),
                       Value::pack(alpha * y.z + high.x, alpha * y.w + high.y)};
    if (REGULAR) {
      if (exists && swiglu) *reinterpret_cast<u32*>(to) = values.x;
      if (exists && !swiglu) *reinterpret_cast<uint2*>(to) = values;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (exists && i < (swiglu ? 2 : 4) && column + i < width)
          to[i] = (i < 2 ? values.x : values.y) >> i % 2 * 16;
      }
    }
  }

 private:
  static float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }
};
