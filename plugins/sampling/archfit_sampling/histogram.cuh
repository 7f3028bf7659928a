// Weighted histograms, and the radix select that is built on them. Weights are integers, so the
// order of the atomic additions cannot change a result. A whole block calls each function.
#pragma once
#include "keys.cuh"

// It lives in shared memory.
struct Histogram {
  u64 bins[BINS];

  void clear() {
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
    __syncthreads();
  }

  // Any thread may call this alone. It adds in halves, because shared memory has no 64-bit atomic
  // addition, and the compiler would put a compare-and-swap loop in its place.
  void add(int bin, u64 weight) {
    u32* halves = reinterpret_cast<u32*>(&bins[bin]);
    const u32 low = weight, before = atomicAdd(&halves[0], low);
    if (const u32 high = (weight >> 32) + (before + low < before)) atomicAdd(&halves[1], high);
  }
};

// Where a running sum of the bins reaches a target.
struct Crossing {
  int bin;        // It is BINS if the sum stays below the target.
  u64 remainder;  // What that bin has to supply.
};

// `target_for` turns the sum of all bins into the target, which must not be 0.
template <class Target>
inline Crossing find_crossing(const u64* bins, Target target_for) {
  constexpr int kEach = BINS / THREADS, kWarps = THREADS / kWarp;
  __shared__ u64 of_warp[kWarps];
  __shared__ Crossing found;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, first = threadIdx.x * kEach;

  __syncthreads();  // The bins are complete, and the previous call's readers have finished.
  u64 weights[kEach], own = 0;
  for (int i = 0; i < kEach; ++i) own += weights[i] = bins[first + i];
  u64 through = own;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const u64 below = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += below;
  }
  if (lane == kWarp - 1) of_warp[warp] = through;
  if (threadIdx.x == 0) found = {BINS, 0};
  __syncthreads();

  u64 before = through - own, total = 0;
  for (int other = 0; other < kWarps; ++other) {
    total += of_warp[other];
    if (other < warp) before += of_warp[other];
  }
  const u64 target = target_for(total);
  for (int i = 0; i < kEach; before += weights[i++])
    if (before < target && before + weights[i] >= target) found = {first + i, target - before};
  __syncthreads();
  return found;
}

// Goes down the keys from the highest to `low`, and returns the one at which their weights reach the
// target, or the last. Each round spreads the range of keys over the bins, and keeps one bin of it.
template <class Weigh, class Target>
inline u64 find_cutoff(const u64* keys, int count, u64 low, Weigh weigh, Target target_for) {
  __shared__ Histogram histogram;
  u64 high = ~0ull, remainder = 0;
  auto for_each_in_range = [&](auto visit) {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS)
      if (const u64 key = keys[i]; low <= key && key <= high) visit(key);
  };
  while (true) {
    // 16-bit logits leave most bits of a key unused, so shrinking the range saves several rounds.
    u64 least = ~0ull, most = 0;
    for_each_in_range([&](u64 key) { least = min(least, key), most = max(most, key); });
    low = ~block_max(~least), high = block_max(most);
    if (low >= high) return low;

    const int shift = 64 - __clzll((high - low) / BINS);
    histogram.clear();
    for_each_in_range([&](u64 key) { histogram.add((high - key) >> shift, weigh(key)); });
    const Crossing crossing = find_crossing(
        histogram.bins, [&](u64 total) { return remainder ? remainder : target_for(total); });
    if (crossing.bin == BINS) return low;

    remainder = crossing.remainder;
    high -= u64(crossing.bin) << shift;
    low = high - min(high - low, (1ull << shift) - 1);
  }
}
