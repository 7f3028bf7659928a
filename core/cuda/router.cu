// Softmax and top-k in one launch, with a warp for each token.
#include "ptx.cuh"

using Value = VALUE;

extern __shared__ u32 keys[];  // one for each expert; a lane reads only those that it wrote

// Orders as the logits do, and gives a tie to the lower id.
inline u32 key_of(float logit, int expert) {
  const u32 bits = Value::pack(logit + 0.f, 0);  // the sum turns -0 into 0
  return (bits ^ (bits & 0x8000 ? 0xffff : 0x8000)) << 16 | (0xffff - expert);
}

inline int expert_of(u32 key) { return 0xffff - (key & 0xffff); }

inline u32 largest_key(u32 at_most, int experts) {
  u32 best = 0;
  for (int expert = threadIdx.x; expert < experts; expert += kWarp)
    if (keys[expert] <= at_most) best = max(best, keys[expert]);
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
    int* ids, float* shares, const u16* logits, int stride, int experts, int top_k,
    int renormalize) {
  const i64 token = blockIdx.x;
  const int lane = threadIdx.x;
  const auto logit = [=](int id) { return Value::unpack(logits[token * stride + id]).x; };
  ids += token * top_k;
  shares += token * top_k;
  await_previous_kernel();
  admit_next_kernel();
  for (int expert = lane; expert < experts; expert += kWarp)
    keys[expert] = key_of(logit(expert), expert);

  u32 chosen = largest_key(~0u, experts);
  const float peak = logit(expert_of(chosen));
  for (int rank = 0; rank < top_k; ++rank) {
    if (rank) chosen = largest_key(chosen - 1, experts);
    if (rank % kWarp == lane) ids[rank] = expert_of(chosen);
  }

  float total = 0;
  for (int expert = lane; expert < experts; expert += kWarp)
    if (!renormalize || keys[expert] >= chosen) total += expf(logit(expert) - peak);
  total = warp_sum(total);
  for (int rank = lane; rank < top_k; rank += kWarp)
    shares[rank] = expf(logit(ids[rank]) - peak) / total;
}
