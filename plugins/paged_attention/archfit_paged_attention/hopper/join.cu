// One head's result: its parts and the new token, weighed by their softmax masses, and the gate.
//
// This starts once `sweep` has waited, so only the parts are still to come. The new token is taken
// in, and put into the cache, while they are being made.
#include "intake.cuh"

constexpr int kAtOnce = AT_ONCE;  // parts, at most 32

// A softmax so far: the logarithm of its peak, its mass below that, and a thread's two sums.
struct Total {
  float best, mass;
  float2 sums;

  // The next of a head's parts, of which `count` are left.
  void add(const float2* parts, const float* log_masses, int count) {
    const int lane = threadIdx.x % kWarp;
    const float log_mass = lane < min(kAtOnce, count) ? log_masses[lane] : -3e38f;
    float2 own[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) own[i] = i < count ? parts[i * kWidth / 2] : float2{};
    float peak = fmaxf(best, log_mass);
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2)
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
    const float kept = two_to(best - peak), share = two_to(log_mass - peak);
    *this = {peak, mass * kept + warp_sum(share), {sums.x * kept, sums.y * kept}};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float factor = __shfl_sync(kAllLanes, share, i);
      sums = {sums.x + own[i].x * factor, sums.y + own[i].y * factor};
    }
  }
};

// Past L1, which may hold older values until a kernel has waited.
inline u32 own_pair(const u16* head) {
  return __ldcg(head + 2 * threadIdx.x) | u32(__ldcg(head + 2 * threadIdx.x + 1)) << 16;
}

// The grid is (head, sequence), with a thread for two values. The scale is to the base 2.
extern "C" __global__ void __launch_bounds__(kWidth / 2) join(
    u32* out, const float2* parts, const float* log_masses, int most_parts,
    const u16* q, int q_row, int q_head, const u16* k, int k_row, int k_head,
    const u16* v, int v_row, int v_head, const u16* gate, int gate_row, int gate_head,
    u16* keys, u32* values, const int* table, int table_stride, const int* positions,
    const float* q_gains, const float* k_gains, float eps, const float* frequencies, float scale) {
  const int head = blockIdx.x, kv_head = head / kGroup, row = blockIdx.y, position = positions[row];
  const i64 nth = i64(row) * kHeads + head;
  out += nth * kWidth / 2 + threadIdx.x;
  admit_next_kernel();
  if (position < 0) {
    await_previous_kernel();
    *out = 0;
    return;
  }

  const i64 page = table[i64(row) * table_stride + position / kPage];
  const u32 value = own_pair(Heads{v, v_row, v_head}.at(row, kv_head));
  const u32 gates = gate ? own_pair(Heads{gate, gate_row, gate_head}.at(row, head)) : 0;
  u16 query[kOwn], key[kOwn];
  Intake(q_gains, eps, frequencies, position)(query, Heads{q, q_row, q_head}.at(row, head));
  Intake(k_gains, eps, frequencies, position)(key, Heads{k, k_row, k_head}.at(row, kv_head));
  const i64 place = ((page * kKvHeads + kv_head) * kPage + position % kPage) * kWidth;
  const bool appends = head % kGroup == 0;
  if (appends) values[place / 2 + threadIdx.x] = value;
  float score = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    score += widen(query[i]) * widen(key[i]);
    if (appends && threadIdx.x < kWarp) keys[place + Intake::index(i)] = key[i];
  }

  Total total = {warp_sum(score) * scale, 1, Value::unpack(value)};
  const int count = Past(position, most_parts).parts();
  await_previous_kernel();
#pragma unroll 1
  for (int done = 0; done < count; done += kAtOnce) {
    const i64 part = nth * most_parts + done;
    total.add(parts + part * kWidth / 2 + threadIdx.x, log_masses + part, count - done);
  }
  float2 y = {__fdividef(total.sums.x, total.mass), __fdividef(total.sums.y, total.mass)};
  if (gate) y = {y.x * sigmoid(Value::unpack(gates).x), y.y * sigmoid(Value::unpack(gates).y)};
  *out = Value::pack(y.x, y.y);
}
