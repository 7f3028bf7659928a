// A counting sort of routes by expert. A route is a token's choice of one expert, and is numbered
// token * top_k + rank.
#include "group.cuh"
#include "ptx.cuh"

constexpr int kSortThreads = SORT_THREADS;
constexpr int kWindow = 8192;  // experts that are counted at once

inline int2 operator+(int2 a, int2 b) { return {a.x + b.x, a.y + b.y}; }

inline int2 warp_inclusive_sum(int2 own) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int2 lower = {
        __shfl_up_sync(kAllLanes, own.x, distance), __shfl_up_sync(kAllLanes, own.y, distance)};
    if (threadIdx.x % kWarp >= distance) own = own + lower;
  }
  return own;
}

inline int warp_total(int own) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, own);
#else
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2)
    own += __shfl_xor_sync(kAllLanes, own, distance);
  return own;
#endif
}

// A block-wide exclusive prefix sum of `own`, starting at `total`. It then adds the block's sum to
// `total`.
inline int2 block_exclusive_sum(int2 own, int2& total) {
  __shared__ int2 of_warps[kSortThreads / kWarp];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int2 so_far = warp_inclusive_sum(own);
  if (lane == kWarp - 1) of_warps[warp] = so_far;
  __syncthreads();
  const int2 each = lane < kSortThreads / kWarp ? of_warps[lane] : int2{};
  auto of_first = [&](int warps) -> int2 {
    return {warp_total(lane < warps ? each.x : 0), warp_total(lane < warps ? each.y : 0)};
  };
  const int2 start = total + of_first(warp) + so_far + int2{-own.x, -own.y};
  total = total + of_first(kWarp);
  return start;
}

// Lists the routes by expert in `order`, leaving out ids outside the banks, and cuts each expert's
// routes into the fewest groups of at most `max_size`: about equal, and in whole granules up to the
// last. The groups that are left over are empty. The order within an expert is arbitrary, and does
// not affect results. Every block counts all the routes, and places those of some of the experts.
// The number of blocks is a power of two.
extern "C" __global__ void __launch_bounds__(kSortThreads) sort(
    int* order, Group* groups, int max_groups, const int* ids, int routes, int experts,
    int max_size, int granule) {
  __shared__ int counters[kWindow];
  await_previous_kernel();
  admit_next_kernel();
  int2 total = {};  // routes and groups
  for (int base = 0; base < experts; base += kWindow) {
    const int span = min(experts - base, kWindow), each = divide_up(span, kSortThreads);
    const int first = threadIdx.x * each, end = min(first + each, span);
    auto for_each_route = [&](auto visit) {
      constexpr int kAtOnce = 8;
      for (int route = threadIdx.x; route < routes; route += kAtOnce * kSortThreads) {
        u32 found[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int next = route + i * kSortThreads;
          found[i] = next < routes ? u32(__ldcg(ids + next)) - base : span;
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          if (found[i] < span) visit(route + i * kSortThreads, found[i]);
      }
      __syncthreads();
    };

    for (int i = first; i < end; ++i) counters[i] = 0;
    __syncthreads();
    for_each_route([&](int, u32 i) { atomicAdd(&counters[i], 1); });

    int2 own = {};
    for (int i = first; i < end; ++i)
      own = own + int2{counters[i], divide_up(counters[i], max_size)};
    int2 at = block_exclusive_sum(own, total);
    for (int i = first; i < end; ++i) {
      const int count = counters[i], cuts = divide_up(count, max_size);
      for (int cut = 0, done = 0; cut < cuts && blockIdx.x == 0; ++cut) {
        const int left = count - done;
        const int size = min(divide_up(left, (cuts - cut) * granule) * granule, left);
        groups[at.y + cut] = {base + i, at.x + done, size, cuts == 1};
        done += size;
      }
      counters[i] = at.x;
      at = at + int2{count, cuts};
    }
    __syncthreads();
    for_each_route([&](int route, u32 i) {
      if ((i & gridDim.x - 1) == blockIdx.x) order[atomicAdd(&counters[i], 1)] = route;
    });
  }
  if (blockIdx.x > 0) return;
  for (int i = total.y + threadIdx.x; i < max_groups; i += kSortThreads) groups[i] = {};
}
