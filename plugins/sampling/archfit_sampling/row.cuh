// A row's parameters, what the kernels tell each other about it, and its probabilities and noise.
#pragma once
#include "keys.cuh"

constexpr int kChunks = divide_up(VOCABULARY, CHUNK);

// core.ops.SamplingRow, which explains the fields.
struct Row {
  u64 seed;
  double top_p;
  float temperature;
  int top_k;
  float min_p, repetition_penalty, frequency_penalty, presence_penalty;
  int position, prompt_length, history, bias, mask;

  bool is_greedy() const { return temperature == 0; }
  bool has_cutoff() const { return top_k > 0 || top_p < 1; }

  // The mass that top-p keeps of a total.
  u64 nucleus(u64 total) const { return ceil(top_p * total); }
};
static_assert(sizeof(Row) == 64);

struct Summary {
  u64 best_of_chunk[kChunks];  // The highest key of each chunk.
  u64 bins[BINS];              // Tokens by depth: their count with top-k, and otherwise their mass.
  u64 winner;                  // The highest key of a kept token's noisy score, so far.
  u64 remainder;               // Without top-k, the mass that top-p still takes of the candidates.
  int candidates;

  // A whole warp must call it.
  u64 best() const {
    u64 key = 0;
    for (int chunk = threadIdx.x % kWarp; chunk < kChunks; chunk += kWarp)
      key = max(key, best_of_chunk[chunk]);
    return warp_max(key);
  }
};
static_assert(sizeof(Summary) == 8 * SUMMARY_WORDS);

inline bool is_token(u64 best) { return best != kNotFinite && score_of(best) > minus_infinity(); }

// The noise lies between -3.2 and 22.9, so a token that is deeper than this could never win.
constexpr float kMaxDepth = 32;

// A token's depth is how far its log-probability lies below that of the best token.
struct Distribution {
  float best_score, inverse_temperature, max_depth;
  u64 stream;

  Distribution(const Row& row, u64 best)
      : best_score(score_of(best)),
        inverse_temperature(1 / row.temperature),
        max_depth(fminf(kMaxDepth, -logf(row.min_p))),
        stream(mix(mix(row.seed) + row.position)) {}

  float depth(float score) const { return __fmul_rn(best_score - score, inverse_temperature); }

  // Whether it passes min-p, and the mask.
  bool is_possible(float depth) const { return depth <= max_depth; }

  static int bin(float depth) { return min(int(depth * (BINS / kMaxDepth)), BINS - 1); }

  // Its probability over the best token's, with 40 bits behind the point.
  static u64 mass(float depth) { return __float2ull_rn(__expf(-depth) * 0x1p40f); }

  // As core.ops.sampling.gumbel_noise. A token wins with a small uniform, where floats are dense.
  u64 noisy_key(float depth, int token) const {
    const u32 bits = mix(stream + token * 0x9e3779b97f4a7c15ull) >> 32;
    const float uniform = (bits + 0.5f) * 0x1p-32f;
    return key_of(-depth - __logf(-log1pf(-uniform)), token);
  }

  static u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
};
