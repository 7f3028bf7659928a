// The second decode kernel. It merges a head's partial outputs, weighted by their log-sum-exps
// (LSEs), with the attention to the new tokens and to any sink, and applies the output gate.
//
// It can start only after `split_kv` has waited for the kernel before it, so q, k, v and the gate
// are ready. While `split_kv` still runs, this kernel scores the new tokens and writes them to the
// cache. It waits only before it reads the partial outputs.
#include "new_tokens.cuh"

constexpr int kAtOnce = MERGED_AT_ONCE;  // how many splits are loaded together; at most 32

// A query's results from the next kAtOnce splits, or from the `count` that are left if those are
// fewer. A thread has two values of each split, and lane i has the LSE of split i.
struct Partials {
  float lse;
  float2 pairs[kAtOnce];

  void load(const float2* partials, const float* lses, int count) {
    const int lane = threadIdx.x % kWarp;
    lse = lane < min(kAtOnce, count) ? lses[lane] : -3e38f;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) pairs[i] = i < count ? partials[i * kWidth / 2] : float2{};
  }
};

// The running state of an online softmax in base 2. A thread accumulates two of the head's values.
struct Merged {
  float row_max, row_sum;
  float2 acc;

  void add_token(float score, float2 value) {
    const float new_max = fmaxf(row_max, score), rescale = two_to(row_max - new_max);
    const float weight = two_to(score - new_max);
    *this = {new_max, row_sum * rescale + weight,
             {acc.x * rescale + value.x * weight, acc.y * rescale + value.y * weight}};
  }

  void add_splits(const Partials& splits) {
    const float lse = splits.lse;
    float new_max = fmaxf(row_max, lse);
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2)
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, distance));
    const float rescale = two_to(row_max - new_max), weight = two_to(lse - new_max);
    *this = {new_max, row_sum * rescale + warp_sum(weight), {acc.x * rescale, acc.y * rescale}};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float factor = __shfl_sync(kAllLanes, weight, i);
      acc = {acc.x + splits.pairs[i].x * factor, acc.y + splits.pairs[i].y * factor};
    }
  }
};

// The grid is (head, kOwnRows rows), with one thread for every two values of the head. `scale`
// includes the factor log2(e), because the softmax is computed in base 2. Given a least count
// of 1 block per SM, rather than none, the assembler no longer saves registers.
extern "C" __global__ void __launch_bounds__(kWidth / 2, SPENDS_REGISTERS) merge(
    u32* out, const float2* partials, const float* lses, int max_splits,
    const u16* q, int q_row, int q_head, const u16* k, int k_row, int k_head,
    const u16* v, int v_row, int v_head, const u16* gate, int gate_row, int gate_head,
    Cached* keys, Cached* values, float k_scale, float v_scale,
    const int* block_tables, int table_stride, const int* positions,
    const float* q_gains, const float* k_gains, float eps, const float* frequencies, float scale,
    const float* sinks) {
  const int head = blockIdx.x, kv_head = head / kGroup;
  const Rows rows(positions);
  const auto head_index = [&](int own) { return i64(rows.last - own) * kHeads + head; };
  out += threadIdx.x;
  admit_next_kernel();
  if (rows.last_position < 0) {
    await_previous_kernel();
    for (int own = 0; own < kOwnRows; ++own) out[head_index(own) * (kWidth / 2)] = 0;
    return;
  }

  // All the loads come first, so that their latencies overlap.
  const Places places(rows, block_tables + i64(rows.last / kRows) * table_stride, kv_head);
  NewValues new_values(rows, {v, v_row, v_head}, kv_head);
  NewKeys new_keys(rows, {k, k_row, k_head}, kv_head);
  u32 gates[kOwnRows];
  NormRope::Input queries[kOwnRows];
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    gates[own] = gate ? load_pair(Heads{gate, gate_row, gate_head}.at(rows.last - own, head)) : 0;
    queries[own] = NormRope::load(Heads{q, q_row, q_head}.at(rows.last - own, head));
  }
  new_keys.prepare(rows, k_gains, eps, frequencies, k_scale);
  new_values.prepare(rows, {v, v_row, v_head}, kv_head, v_scale);

  // The scores are indexed by the ages of the query and of the key. If each warp has scored every
  // key, they stay in registers.
  using Scores = float[kOwnRows][kTurns * kScorers];
  __shared__ Scores exchanged;
  Scores kept;
  Scores& scores = kScorers > 1 ? exchanged : kept;
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    const int position = rows.last_position - own;
    float query[kPerLane];
    NormRope(q_gains, eps, frequencies, position, query_factor(position))(query, queries[own]);
    hadamard(query, 1);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float score = new_keys.dot(turn, query, k_scale) * scale;
      if (kScorers == 1 || (threadIdx.x % kWarp == 0 && !NewKeys::is_repeated()))
        scores[own][NewKeys::age(turn)] = score;
    }
  }
  const bool appends = head % kGroup == 0;
  new_values.append(values, places, appends);
  new_keys.append(keys, places, appends);
  if constexpr (kScorers > 1) __syncthreads();

  Merged merged[kOwnRows];
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    merged[own] = {scores[own][own], 1, new_values.of(own, v_scale)};
#pragma unroll
    for (int age = own + 1; age < smaller(own + kReach, kAges); ++age)
      if (age <= rows.oldest) merged[own].add_token(scores[own][age], new_values.of(age, v_scale));
    // A sink is like a token whose value is zero.
    if constexpr (kSinks) merged[own].add_token(sinks[head] * kLog2E, {});
  }

  const int count = Splits(rows.position(rows.oldest), max_splits).count();
  await_previous_kernel();
#pragma unroll 1
  for (int done = 0; done < count; done += kAtOnce) {
    Partials loaded[kOwnRows];
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const i64 split = head_index(own) * max_splits + done;
      loaded[own].load(partials + split * (kWidth / 2) + threadIdx.x, lses + split, count - done);
    }
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) merged[own].add_splits(loaded[own]);
  }
#pragma unroll
  for (int own = 0; own < kOwnRows; ++own) {
    const auto [_, sum, acc] = merged[own];
    const float2 logits = Value::unpack(gates[own]);
    float2 y = {__fdividef(acc.x, sum), __fdividef(acc.y, sum)};
    if (gate) y = {y.x * sigmoid(logits.x), y.y * sigmoid(logits.y)};
    out[head_index(own) * (kWidth / 2)] = Value::pack(y.x, y.y);
  }
}
