// The second decode kernel. It merges a head's partial outputs, weighted by their log-sum-exps
// (LSEs), with the attention to the new token and to any sink, and applies the output gate.
//
// It can start only after `split_kv` has waited for the kernel before it, so q, k, v and the gate
// are ready. While `split_kv` still runs, this kernel scores the new token and writes it to the
// cache. It waits only before it reads the partial outputs.
#include "norm_rope.cuh"
#include "splits.cuh"

constexpr int kAtOnce = MERGED_AT_ONCE;  // how many splits are loaded together; at most 32
constexpr bool kNormsValues = V_NORMS;
constexpr float kValueEps = V_EPS;

// The running state of an online softmax in base 2. A thread accumulates two of the head's values.
struct Merged {
  float row_max, row_sum;
  float2 acc;

  // A sink is like a token whose value is zero.
  void add_sink(float logit) {
    const float new_max = fmaxf(row_max, logit), rescale = two_to(row_max - new_max);
    const float weight = two_to(logit - new_max);
    *this = {new_max, row_sum * rescale + weight, {acc.x * rescale, acc.y * rescale}};
  }

  // Merges the next kAtOnce splits, or the `count` that are left if those are fewer.
  void add(const float2* partials, const float* lses, int count) {
    const int lane = threadIdx.x % kWarp;
    const float lse = lane < min(kAtOnce, count) ? lses[lane] : -3e38f;
    float2 loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = i < count ? partials[i * kWidth / 2] : float2{};
    float new_max = fmaxf(row_max, lse);
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2)
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, distance));
    const float rescale = two_to(row_max - new_max), weight = two_to(lse - new_max);
    *this = {new_max, row_sum * rescale + warp_sum(weight), {acc.x * rescale, acc.y * rescale}};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float factor = __shfl_sync(kAllLanes, weight, i);
      acc = {acc.x + loaded[i].x * factor, acc.y + loaded[i].y * factor};
    }
  }
};

// Loads this thread's two values. It bypasses L1, which may be stale until the kernel has waited.
inline u32 load_pair(const u16* head) {
  return __ldcg(head + 2 * threadIdx.x) | u32(__ldcg(head + 2 * threadIdx.x + 1)) << 16;
}

// Applies the weightless RMS norm to this thread's two values of a head. Each warp reads the whole
// head, so that no warp waits for another.
inline float2 norm_value(float2 value, const u16* head) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float x = widen(__ldcg(head + NormRope::index(i)));
    squares += x * x;
  }
  const float scale = inverse_rms(squares, kValueEps);
  return {value.x * scale, value.y * scale};
}

// Rounds a value as the cache does, and returns it as later steps will read it. With `stores`, it
// also becomes the pool's `nth` value.
inline float as_cached(float value, float scale, void* pool, i64 nth, bool stores) {
  if constexpr (kFp8) {
    const u8 bits = to_e4m3(value / scale);
    if (stores) static_cast<u8*>(pool)[nth] = bits;
    return Float16::unpack(e4m3_to_float16(bits)).x * scale;
  } else {
    if (stores) static_cast<u16*>(pool)[nth] = narrow(value);
    return widen(narrow(value));
  }
}

// The grid is (head, sequence), with one thread for every two values of the head. `scale`
// includes the factor log2(e), because the softmax is computed in base 2.
extern "C" __global__ void __launch_bounds__(kWidth / 2) merge(
    u32* out, const float2* partials, const float* lses, int max_splits,
    const u16* q, int q_row, int q_head, const u16* k, int k_row, int k_head,
    const u16* v, int v_row, int v_head, const u16* gate, int gate_row, int gate_head,
    void* keys, void* values, float k_scale, float v_scale,
    const int* block_tables, int table_stride, const int* positions,
    const float* q_gains, const float* k_gains, float eps, const float* frequencies, float scale,
    const float* sinks) {
  const int head = blockIdx.x, kv_head = head / kGroup, row = blockIdx.y, position = positions[row];
  const i64 head_index = i64(row) * kHeads + head;
  out += head_index * kWidth / 2 + threadIdx.x;
  admit_next_kernel();
  if (position < 0) {
    await_previous_kernel();
    *out = 0;
    return;
  }

  const i64 page = block_tables[i64(row) * table_stride + position / kPage];
  const u16* new_value = Heads{v, v_row, v_head}.at(row, kv_head);
  float2 value = Value::unpack(load_pair(new_value));
  const u32 gates = gate ? load_pair(Heads{gate, gate_row, gate_head}.at(row, head)) : 0;
  float query[kPerLane], key[kPerLane];
  NormRope(q_gains, eps, frequencies, position, query_factor(position))(
      query, Heads{q, q_row, q_head}.at(row, head));
  NormRope(k_gains, eps, frequencies, position)(key, Heads{k, k_row, k_head}.at(row, kv_head));
  if constexpr (kNormsValues) value = norm_value(value, new_value);
  hadamard(query, 1), hadamard(key, 1.f / 8);
  const i64 address = ((page * kKvHeads + kv_head) * kPage + position % kPage) * kWidth;
  const bool appends = head % kGroup == 0;
  value.x = as_cached(value.x, v_scale, values, address + 2 * threadIdx.x, appends);
  value.y = as_cached(value.y, v_scale, values, address + 2 * threadIdx.x + 1, appends);
  float score = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const bool stores = appends && threadIdx.x < kWarp;
    key[i] = as_cached(key[i], k_scale, keys, address + NormRope::index(i), stores);
    score += widen(narrow(query[i])) * key[i];
  }

  Merged merged = {warp_sum(score) * scale, 1, value};
  if constexpr (kSinks) merged.add_sink(sinks[head] * kLog2E);
  const int count = Splits(position, max_splits).count();
  await_previous_kernel();
#pragma unroll 1
  for (int done = 0; done < count; done += kAtOnce) {
    const i64 split = head_index * max_splits + done;
    merged.add(partials + split * kWidth / 2 + threadIdx.x, lses + split, count - done);
  }
  float2 y = {__fdividef(merged.acc.x, merged.row_sum), __fdividef(merged.acc.y, merged.row_sum)};
  if (gate) y = {y.x * sigmoid(Value::unpack(gates).x), y.y * sigmoid(Value::unpack(gates).y)};
  *out = Value::pack(y.x, y.y);
}
