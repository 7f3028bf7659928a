// Sampling without a sort. A block takes a chunk of a row, so that even one row fills many SMs.
//
//   score      applies the mask, the bias and the penalties, and finds each chunk's best token.
//   histogram  bins the tokens by their depth below the best one.
//   split      finds the bin that the cutoff falls into. Tokens that are surely kept get their
//              noise at once, and those that may be kept are listed as candidates.
//   select     finds the exact cutoff among the candidates, and writes the winner.
//
// A greedy row skips `histogram` and `split`. A row without top-k or top-p skips `histogram`.
#include "histogram.cuh"
#include "row.cuh"

constexpr int kEach = CHUNK / THREADS;
constexpr int kResultNotFinite = -1, kResultNothingAllowed = -2;

// A chunk's token `i` of this thread's `kEach`.
inline int token_at(int i) { return blockIdx.x * CHUNK + i * THREADS + threadIdx.x; }

template <class T>
inline T* row_of(T* matrix, int row, int stride = VOCABULARY) { return matrix + i64(row) * stride; }

template <class Value>
struct Logit {
  u16 bits;
  operator float() const { return Value::unpack(bits).x; }
};

template <>
struct Logit<float> {
  float value;
  operator float() const { return value; }
};

// All loads are issued before any is used. Places past the vocabulary get `outside`.
template <class T>
inline void load_chunk(float (&values)[kEach], const T* row, float outside) {
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    values[i] = token_at(i) < VOCABULARY ? float(row[token_at(i)]) : outside;
}

inline void begin_kernel() {
  await_previous_kernel();
  admit_next_kernel();
}

// Each step is rounded by itself, as the reference does, so that both see the same ties.
inline void penalize(float (&scores)[kEach], const Row& row, const int* history) {
  constexpr u32 kInPrompt = 1u << 31;
  __shared__ u32 seen[CHUNK];  // kInPrompt, and how often the token is in the reply
  for (int i = threadIdx.x; i < CHUNK; i += THREADS) seen[i] = 0;
  __syncthreads();
  const int first = row.repetition_penalty == 1 ? row.prompt_length : 0;
#pragma unroll 4
  for (int position = first + threadIdx.x; position < row.position; position += THREADS) {
    const u32 place = history[position] - blockIdx.x * CHUNK;
    if (place >= CHUNK) continue;
    if (position < row.prompt_length) atomicOr(&seen[place], kInPrompt);
    else atomicAdd(&seen[place], 1);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const u32 marks = seen[i * THREADS + threadIdx.x], count = marks & ~kInPrompt;
    if (!marks) continue;
    float& score = scores[i];
    const float repetition = row.repetition_penalty;
    score = score > 0 ? __fdiv_rn(score, repetition) : __fmul_rn(score, repetition);
    if (count) score = score - __fmul_rn(row.frequency_penalty, count) - row.presence_penalty;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_score(const Row* rows, Summary* summaries, float* all_scores, const Logit<VALUE>* logits,
             int logit_stride, const u32* masks, const float* biases, const int* histories,
             int history_stride) {
  begin_kernel();
  float scores[kEach];
  load_chunk(scores, row_of(logits, blockIdx.y, logit_stride), 0);
  const Row row = rows[blockIdx.y];
  bool is_finite = true;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    is_finite &= isfinite(scores[i]);
    if (token_at(i) >= VOCABULARY) scores[i] = minus_infinity();
  }

  if (row.mask >= 0) {
    const u32* mask = row_of(masks, row.mask, divide_up(VOCABULARY, 32));
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (const u32 token = token_at(i); token < VOCABULARY && !(mask[token / 32] >> token % 32 & 1))
        scores[i] = minus_infinity();
  }
  if (row.bias >= 0) {
    float bias[kEach];
    load_chunk(bias, row_of(biases, row.bias), 0);
#pragma unroll
    for (int i = 0; i < kEach; ++i) scores[i] += bias[i];
  }
  if (row.history >= 0) penalize(scores, row, row_of(histories, row.history, history_stride));

  float top = scores[0];
  int top_token = token_at(0);
#pragma unroll
  for (int i = 1; i < kEach; ++i)
    if (scores[i] > top) top = scores[i], top_token = token_at(i);
  const u64 best = block_max(is_finite ? key_of(top, top_token) : kNotFinite);
  Summary& summary = summaries[blockIdx.y];
  if (threadIdx.x == 0) summary.best_of_chunk[blockIdx.x] = best;
  if (row.is_greedy()) return;

#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (token_at(i) < VOCABULARY) row_of(all_scores, blockIdx.y)[token_at(i)] = scores[i];
  if (blockIdx.x == 0) {
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) summary.bins[bin] = 0;
    if (threadIdx.x == 0) summary.winner = 0, summary.candidates = 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_histogram(const Row* rows, Summary* summaries, const float* all_scores) {
  __shared__ Histogram histogram;
  begin_kernel();
  const Row row = rows[blockIdx.y];
  if (row.is_greedy() || !row.has_cutoff()) return;
  float scores[kEach];
  load_chunk(scores, row_of(all_scores, blockIdx.y), minus_infinity());
  Summary& summary = summaries[blockIdx.y];
  const u64 best = summary.best();
  if (!is_token(best)) return;

  const Distribution distribution(row, best);
  histogram.clear();
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (const float depth = distribution.depth(scores[i]); distribution.is_possible(depth))
      histogram.add(Distribution::bin(depth), row.top_k ? 1 : Distribution::mass(depth));
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
    if (histogram.bins[bin]) atomicAdd(&summary.bins[bin], histogram.bins[bin]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_split(const Row* rows, Summary* summaries, const float* all_scores, u64* all_candidates) {
  begin_kernel();
  const Row row = rows[blockIdx.y];
  if (row.is_greedy()) return;
  float scores[kEach];
  load_chunk(scores, row_of(all_scores, blockIdx.y), minus_infinity());
  Summary& summary = summaries[blockIdx.y];
  const u64 best = summary.best();
  if (!is_token(best)) return;

  // Tokens in the bins from `first` to `last` are candidates, and those before are kept. With top-k
  // all that it keeps are candidates, since top-p can be placed only once their mass is known.
  int first = BINS, last = BINS;
  if (row.has_cutoff()) {
    const Crossing crossing = find_crossing(
        summary.bins, [&](u64 total) { return row.top_k ? u64(row.top_k) : row.nucleus(total); });
    first = row.top_k ? 0 : crossing.bin, last = crossing.bin;
    if (blockIdx.x == 0 && threadIdx.x == 0) summary.remainder = crossing.remainder;
  }

  const Distribution distribution(row, best);
  u64* candidates = row_of(all_candidates, blockIdx.y);
  u64 winner = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float depth = distribution.depth(scores[i]);
    if (!distribution.is_possible(depth)) continue;
    if (const int bin = Distribution::bin(depth); bin < first)
      winner = max(winner, distribution.noisy_key(depth, token_at(i)));
    else if (bin <= last)
      candidates[atomicAdd(&summary.candidates, 1)] = key_of(scores[i], token_at(i));
  }
  winner = block_max(winner);
  if (threadIdx.x == 0 && winner) atomicMax(&summary.winner, winner);
}

// The highest noisy key among the candidates that top-k and top-p keep.
inline u64 best_candidate(const Row& row, const Summary& summary, const u64* keys, u64 best) {
  const Distribution distribution(row, best);
  const int count = summary.candidates;
  auto depth = [&](u64 key) { return distribution.depth(score_of(key)); };
  u64 cutoff = 0;
  if (row.top_k)
    cutoff = find_cutoff(
        keys, count, cutoff, [](u64) { return 1ull; }, [&](u64) { return u64(row.top_k); });
  if (row.top_p < 1)
    cutoff = find_cutoff(
        keys, count, cutoff, [&](u64 key) { return Distribution::mass(depth(key)); },
        [&](u64 total) { return row.top_k ? row.nucleus(total) : summary.remainder; });

  u64 winner = 0;
  for (int i = threadIdx.x; i < count; i += THREADS)
    if (const u64 key = keys[i]; key >= cutoff)
      winner = max(winner, distribution.noisy_key(depth(key), token_of(key)));
  return block_max(winner);
}

extern "C" __global__ void __launch_bounds__(THREADS)
sample_select(const Row* rows, const Summary* summaries, const u64* all_candidates, i64* tokens) {
  begin_kernel();
  const Row row = rows[blockIdx.y];
  const Summary& summary = summaries[blockIdx.y];
  const u64 best = summary.best();
  int token = token_of(best);
  if (!is_token(best)) {
    token = best == kNotFinite ? kResultNotFinite : kResultNothingAllowed;
  } else if (!row.is_greedy()) {
    const u64* candidates = row_of(all_candidates, blockIdx.y);
    // No token has a depth if a penalty took the best score past the largest float.
    if (const u64 winner = max(summary.winner, best_candidate(row, summary, candidates, best)))
      token = token_of(winner);
  }
  if (threadIdx.x == 0) tokens[blockIdx.y] = token;
}
