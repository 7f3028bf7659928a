// Softmax and top-k in one launch, with a warp for each token.
#include "ptx.cuh"

using Value = VALUE;

constexpr int kExperts = EXPERTS, kTopK = TOP_K;
constexpr int kKeysPerLane = divide_up(kExperts, kWarp), kRanksPerLane = divide_up(kTopK, kWarp);
constexpr int kUnrolled = 32;  // With more keys than this per lane, they go to local memory.

// A sort key that orders as the logits do, with ties going to the lower id. No expert's key is 0.
inline u32 key_of(u16 logit, int expert) {
  const u32 bits = logit == 0x8000 ? 0 : logit;  // -0 is 0
  return (bits ^ (bits & 0x8000 ? 0xffff : 0x8000)) << 16 | (0xffff - expert);
}

inline int expert_of(u32 key) { return 0xffff - (key & 0xffff); }
inline float logit_of(u32 key) {
  return Value::unpack(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff)).x;
}

inline u32 largest(const u32 (&keys)[kKeysPerLane], u32 at_most) {
  u32 best = 0;
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i) best = max(best, keys[i] <= at_most ? keys[i] : 0);
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, best);
#else
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2)
    best = max(best, __shfl_xor_sync(kAllLanes, best, distance));
  return best;
#endif
}

// ids and shares [tokens, top_k] from logits [tokens, experts].
extern "C" __global__ void route(
    int* ids, float* shares, const u16* logits, int stride, int renormalize) {
  const i64 token = blockIdx.x;
  const int lane = threadIdx.x;
  admit_next_kernel();
  await_previous_kernel();
  u32 keys[kKeysPerLane], ranked[kRanksPerLane];
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i) {
    const int expert = i * kWarp + lane;
    keys[i] = expert < kExperts ? key_of(logits[token * stride + expert], expert) : 0;
  }

  u32 chosen = largest(keys, ~0u);
  const float max_logit = logit_of(chosen);
#pragma unroll 1
  for (int rank = 0; rank < kTopK; ++rank) {
    if (rank) chosen = largest(keys, chosen - 1);
    if (rank % kWarp == lane) ranked[kRanksPerLane > 1 ? rank / kWarp : 0] = chosen;
  }

  float total = 0;
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i)
    total += keys[i] >= (renormalize ? chosen : 1) ? __expf(logit_of(keys[i]) - max_logit) : 0;
  total = warp_sum(total);
  for (int i = 0; i < kRanksPerLane && i * kWarp + lane < kTopK; ++i) {
    ids[token * kTopK + i * kWarp + lane] = expert_of(ranked[i]);
    shares[token * kTopK + i * kWarp + lane] = __expf(logit_of(ranked[i]) - max_logit) / total;
  }
}
