// A piece is 16 bytes, the most that a thread moves at once: eight values of the format VALUE.
#pragma once
#include "ptx.cuh"

using Eight = float[8];

inline void unpack(Eight& wide, uint4 piece) {
  const u32 pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = VALUE::unpack(pairs[i]);
    wide[2 * i] = pair.x, wide[2 * i + 1] = pair.y;
  }
}

inline uint4 pack(const Eight& y) {
  return {VALUE::pack(y[0], y[1]), VALUE::pack(y[2], y[3]), VALUE::pack(y[4], y[5]),
          VALUE::pack(y[6], y[7])};
}

inline void load_eight(Eight& wide, const float4* from) {
  const float4 low = from[0], high = from[1];
  wide[0] = low.x, wide[1] = low.y, wide[2] = low.z, wide[3] = low.w;
  wide[4] = high.x, wide[5] = high.y, wide[6] = high.z, wide[7] = high.w;
}

inline void store_eight(float4* to, const Eight& wide) {
  to[0] = {wide[0], wide[1], wide[2], wide[3]};
  to[1] = {wide[4], wide[5], wide[6], wide[7]};
}
