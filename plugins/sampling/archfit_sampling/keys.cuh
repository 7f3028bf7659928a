// A token and its score as one integer, so that a maximum ranks by score and breaks ties by id.
#pragma once
#include "ptx.cuh"

using u64 = unsigned long long;

constexpr u32 kSign = 0x80000000;

// It outranks every other key, and marks a row that has a logit which is not finite.
constexpr u64 kNotFinite = ~0ull;

inline float minus_infinity() { return __uint_as_float(0xff800000); }

inline u64 key_of(float score, int token) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0.f));  // Adding 0 turns -0 into 0.
  return u64(bits & kSign ? ~bits : bits | kSign) << 32 | ~u32(token);
}

inline float score_of(u64 key) {
  const u32 bits = key >> 32;
  return __uint_as_float(bits & kSign ? bits ^ kSign : ~bits);
}

inline int token_of(u64 key) { return ~u32(key); }

inline u64 warp_max(u64 key) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2)
    key = max(key, __shfl_xor_sync(kAllLanes, key, distance));
  return key;
}

// Every thread of the block must call it, and gets the result.
inline u64 block_max(u64 key) {
  __shared__ u64 of_warp[THREADS / kWarp];
  key = warp_max(key);
  __syncthreads();  // The previous call's readers have finished.
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = key;
  __syncthreads();
  return warp_max(of_warp[threadIdx.x % (THREADS / kWarp)]);
}
