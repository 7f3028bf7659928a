// The gates of one value head in one chunk.
#pragma once
#include "prepared.cuh"

struct Gates {
  float log_decays[kChunk];  // G, to the base 2
  float betas[kChunk];

  // One warp computes the gates, two tokens per lane. Tokens past the end neither decay nor write.
  void compute(float2* decays, const RawGates& raw, int head, int row, int tokens) {
    const int lane = threadIdx.x % kWarp;
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i, at = row + min(token, tokens - 1);
      const float step = raw.log_decay(at, head), beta = raw.beta(at, head);
      steps[i] = token < tokens ? step : 0;
      betas[token] = token < tokens ? beta : 0;
    }
    float total = steps[0] + steps[1];
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, total, distance);
      if (lane >= distance) total += earlier;
    }
    const float before = __shfl_up_sync(kAllLanes, total, 1);
    const float sums[] = {(lane ? before : 0) + steps[0], total};
    const float last = __shfl_sync(kAllLanes, tokens % 2 ? sums[0] : sums[1], (tokens - 1) / 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      log_decays[token] = sums[i];
      if (token < tokens) decays[token] = {two_to(sums[i]), two_to(fminf(last - sums[i], 0))};
    }
  }

  // Multiplies each product by the decay from its column's token to its row's. Entries above the
  // diagonal become 0.
  void apply_decay(Sums& decayed, Sums& products) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = threadIdx.x / kWarp * 16 + row_of(i), column = column_of(i);
      const float own = log_decays[row];
      const float2 theirs = reinterpret_cast<const float2&>(log_decays[column]);
      const float2 pair = pair_of(products, i);
      pair_of(decayed, i) = {column <= row ? pair.x * two_to(fminf(own - theirs.x, 0)) : 0,
                           column < row ? pair.y * two_to(fminf(own - theirs.y, 0)) : 0};
    }
  }
};
