// E4M3 to float16, for cards that have no instruction for it.
//
// A code's bits, put at a float16's sign and at the low end of its exponent, are its value divided
// by `kE4m3Unit`. That holds for subnormals too. The codes for NaN would count as 480.
#pragma once
#include "ptx.cuh"

constexpr float kE4m3Unit = 0x1p8f;

// The first or the second pair of a word's four values.
inline u32 widen_e4m3(u32 word, int pair) {
  const u32 high_bytes = __byte_perm(word, 0, pair ? 0x3424 : 0x1404);
  return keep_and_set(high_bytes, 0x80008000, high_bytes >> 1 & 0x3f803f80);
}

inline uint4 widen_e4m3(uint2 eight) {
  return {widen_e4m3(eight.x, 0), widen_e4m3(eight.x, 1),
          widen_e4m3(eight.y, 0), widen_e4m3(eight.y, 1)};
}
