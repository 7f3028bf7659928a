// A token's probabilities and their top-k in one launch, with a warp for each token.
#include "ptx.cuh"

using Value = VALUE;

constexpr int kExperts = EXPERTS, kTopK = TOP_K;
constexpr int kKeysPerLane = divide_up(kExperts, kWarp), kRanksPerLane = divide_up(kTopK, kWarp);
constexpr int kUnrolled = 32;  // With more keys than this per lane, they go to local memory.

inline u32 warp_max(u32 own) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, own);
#else
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2)
    own = max(own, __shfl_xor_sync(kAllLanes, own, distance));
  return own;
#endif
}

inline u32 largest(const u32 (&keys)[kKeysPerLane], u32 at_most) {
  u32 best = 0;
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i) best = max(best, keys[i] <= at_most ? keys[i] : 0);
  return warp_max(best);
}

// A token's routes. Lane l has the ranks l, l + 32 and so on.
struct Routes {
  int experts[kRanksPerLane];
  float shares[kRanksPerLane];
};

// ---- Softmax: a 16-bit logit and its expert's id make one key. ----

// A sort key that orders as the logits do, with ties going to the lower id. No expert's key is 0.
inline u32 key_of(u16 logit, int expert) {
  const u32 bits = logit == 0x8000 ? 0 : logit;  // -0 is 0
  return (bits ^ (bits & 0x8000 ? 0xffff : 0x8000)) << 16 | (0xffff - expert);
}

inline int expert_of(u32 key) { return 0xffff - (key & 0xffff); }
inline float logit_of(u32 key) {
  return Value::unpack(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff)).x;
}

// Returns what the routes' shares are to be divided by.
inline float by_softmax(Routes& routes, const u16* logits, bool renormalize) {
  u32 keys[kKeysPerLane];
  await_previous_kernel();
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i) {
    const int expert = i * kWarp + threadIdx.x;
    keys[i] = expert < kExperts ? key_of(logits[expert], expert) : 0;
  }

  u32 chosen = largest(keys, ~0u), ranked[kRanksPerLane] = {};
  const float max_logit = logit_of(chosen);
#pragma unroll 1
  for (int rank = 0; rank < kTopK; ++rank) {
    if (rank) chosen = largest(keys, chosen - 1);
    if (rank % kWarp == threadIdx.x) ranked[kRanksPerLane > 1 ? rank / kWarp : 0] = chosen;
  }
  for (int i = 0; i < kRanksPerLane; ++i) {
    routes.experts[i] = expert_of(ranked[i]);
    routes.shares[i] = __expf(logit_of(ranked[i]) - max_logit);
  }

  float total = 0;
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i)
    total += keys[i] >= (renormalize ? chosen : 1) ? __expf(logit_of(keys[i]) - max_logit) : 0;
  return warp_sum(total);
}

// ---- Sigmoid: a biased probability needs all 32 bits of its key, so the id is found apart. ----

// A sort key that orders as the scores do. It is never 0, which marks an expert that was taken.
inline u32 key_of(float score) {
  const u32 bits = __float_as_uint(score);
  return max(bits ^ (bits >> 31 ? ~0u : 1u << 31), 1u);
}

inline float probability(u16 logit) { return 1 / (1 + expf(-Value::unpack(logit).x)); }

inline float by_sigmoid(Routes& routes, const u16* logits, const float* bias, bool renormalize) {
  float biases[kKeysPerLane];
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i)
    biases[i] = bias[min(int(i * kWarp + threadIdx.x), kExperts - 1)];
  await_previous_kernel();
  u32 keys[kKeysPerLane];
#pragma unroll kUnrolled
  for (int i = 0; i < kKeysPerLane; ++i) {
    const int expert = i * kWarp + threadIdx.x;
    keys[i] = expert < kExperts ? key_of(probability(logits[expert]) + biases[i]) : 0;
  }

#pragma unroll 1
  for (int rank = 0; rank < kTopK; ++rank) {
    const u32 best = largest(keys, ~0u);
    u32 first = ~0u;  // A tie goes to the lower id.
#pragma unroll kUnrolled
    for (int i = kKeysPerLane - 1; i >= 0; --i)
      first = keys[i] == best ? i * kWarp + threadIdx.x : first;
    first = ~warp_max(~first);
#pragma unroll kUnrolled
    for (int i = 0; i < kKeysPerLane; ++i) keys[i] = i * kWarp + threadIdx.x == first ? 0 : keys[i];
    if (rank % kWarp == threadIdx.x) routes.experts[kRanksPerLane > 1 ? rank / kWarp : 0] = first;
  }

  float total = 0;
  for (int i = 0; i < kRanksPerLane && i * kWarp + threadIdx.x < kTopK; ++i)
    total += routes.shares[i] = probability(logits[routes.experts[i]]);
  return renormalize ? warp_sum(total) + 1e-20f : 1;  // Every probability may have underflowed.
}

// ids and shares [tokens, top_k] from logits [tokens, experts]. The last two arguments have a value
// for each expert, and are read only with SIGMOID and EXPERT_SCALES.
extern "C" __global__ void route(
    int* ids, float* shares, const u16* logits, int stride, int renormalize,
    const float* selection_bias, const float* expert_scales) {
  const i64 token = blockIdx.x;
  admit_next_kernel();
  Routes routes;
  logits += token * stride;
  const float total = SIGMOID ? by_sigmoid(routes, logits, selection_bias, renormalize)
                              : by_softmax(routes, logits, renormalize);
  for (int i = 0; i < kRanksPerLane && i * kWarp + threadIdx.x < kTopK; ++i) {
    const i64 route = token * kTopK + i * kWarp + threadIdx.x;
    const float scale = EXPERT_SCALES ? expert_scales[routes.experts[i]] : 1;
    ids[route] = routes.experts[i];
    shares[route] = routes.shares[i] / total * scale;
  }
}
