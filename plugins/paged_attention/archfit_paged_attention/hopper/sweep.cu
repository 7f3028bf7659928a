// Attention of up to eight query heads of one KV head to one part of a sequence's past.
#include "intake.cuh"
#include "pages.cuh"

constexpr int kTiles = divide_up(kGroup, kColumns);

struct Outcome {
  float sums[kColumns][kWidth + 4];  // the 4 spread them over the banks
  float best[kColumns], mass[kColumns];
};

struct Shared {
  union {
    Ring ring;
    Outcome outcome;  // afterwards
  } warps[kSweepWarps];
  Queries queries;
};
static_assert(sizeof(Shared) <= SHARED);

inline void hand_over(Outcome& outcome, const Softmax& softmax) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int column = column_of(0) + i % 2;
    outcome.sums[column][i / 4 * 16 + row_of(i / 2)] = softmax.sums[i / 4][i % 4];
    if (i < 2 && row_of(0) == 0)
      outcome.best[column] = softmax.best[i], outcome.mass[column] = softmax.mass[i];
  }
}

// The warps' outcomes for one head, as its attended values and the logarithm of its mass.
inline void merge(float4* values, float* log_mass, const Shared& shared, int column) {
  float peak = -1e30f, mass = 0, shares[kSweepWarps];
  for (const auto& warp : shared.warps) peak = fmaxf(peak, warp.outcome.best[column]);
#pragma unroll
  for (int i = 0; i < kSweepWarps; ++i) {
    shares[i] = two_to(shared.warps[i].outcome.best[column] - peak);
    mass += shares[i] * shared.warps[i].outcome.mass[column];
  }
  const float unit = __fdividef(1, mass);
  for (int quad = threadIdx.x % kWarp; quad < kWidth / 4; quad += kWarp) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kSweepWarps; ++i) {
      const float* sums = shared.warps[i].outcome.sums[column];
      const float4 own = reinterpret_cast<const float4*>(sums)[quad];
      const float by = shares[i] * unit;
      sum = {sum.x + own.x * by, sum.y + own.y * by, sum.z + own.z * by, sum.w + own.w * by};
    }
    values[quad] = sum;
  }
  if (threadIdx.x % kWarp == 0) *log_mass = peak + __log2f(mass);
}

// The grid is (KV head x tile of its query heads, sequence, part). The scale is to the base 2.
extern "C" __global__ void __launch_bounds__(kSweepWarps * kWarp, 2) sweep(
    float4* parts, float* log_masses, const u16* q, int q_row, int q_head,
    const uint4* keys, const uint4* values, const int* table, int table_stride,
    const int* positions, const float* q_gains, float eps, const float* frequencies, float scale) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // now known to be uniform
  const int kv_head = blockIdx.x / kTiles, member = blockIdx.x % kTiles * kColumns;
  const int first_head = kv_head * kGroup + member, heads = min(kGroup - member, kColumns);
  const int row = blockIdx.y, part = blockIdx.z, position = positions[row];
  const Past past(position, gridDim.z);
  const int first = past.first_page + part * past.part_pages;
  const int end = min(first + past.part_pages, past.end_page);
  if (first >= end) return await_previous_kernel();

  const int head_start = kv_head * kPage * kHeadPieces;
  const Pages pages = {keys + head_start, values + head_start, table + i64(row) * table_stride,
                       first + warp, end, position};
  // Only the last page can still be being written, by the call before this one.
  const bool starts_with_last =
      pages.count() <= kStages && pages.place(pages.count() - 1) == past.end_page - 1;
  const Intake intake(q_gains, eps, frequencies, position);
  if (starts_with_last) await_previous_kernel();
  Softmax::start(shared.warps[warp].ring, pages);
  await_previous_kernel();
  admit_next_kernel();

  for (int column = warp; column < kColumns; column += kSweepWarps) {
    u16 query[kOwn] = {};
    if (column < heads) intake(query, Heads{q, q_row, q_head}.at(row, first_head + column));
#pragma unroll
    for (int i = 0; i < kOwn; ++i) shared.queries[column][Intake::index(i)] = query[i];
  }
  __syncthreads();

  Softmax softmax;
  softmax.run(shared.warps[warp].ring, pages, shared.queries, scale);
  hand_over(shared.warps[warp].outcome, softmax);
  __syncthreads();
  for (int column = warp; column < heads; column += kSweepWarps) {
    const i64 nth = (i64(row) * kHeads + first_head + column) * gridDim.z + part;
    merge(parts + nth * (kWidth / 4), log_masses + nth, shared, column);
  }
}
