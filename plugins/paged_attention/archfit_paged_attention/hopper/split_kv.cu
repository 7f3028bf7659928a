// The first decode kernel. A thread block attends with up to eight query heads of one KV head to
// one split of a sequence's cached tokens, and stores a partial output and its log-sum-exp (LSE).
#include "norm_rope.cuh"
#include "online_softmax.cuh"

constexpr int kTiles = divide_up(kGroup, kColumns);

struct WarpResult {
  float acc[kColumns][kWidth + 4];  // the padding of 4 avoids bank conflicts
  float row_max[kColumns], row_sum[kColumns];
};

struct Shared {
  union {
    Ring ring;
    WarpResult result;  // it reuses the ring buffer's memory once the warp has finished
  } warps[kSplitWarps];
  Queries queries;
};
static_assert(sizeof(Shared) <= SHARED);

inline void store_result(WarpResult& result, const Softmax& softmax) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int column = column_of(0) + i % 2;
    result.acc[column][i / 4 * 16 + summed_row(i / 2)] = softmax.acc[i / 4][i % 4];
    if (i < 2 && row_of(0) == 0)
      result.row_max[column] = softmax.row_max[i], result.row_sum[column] = softmax.row_sum[i];
  }
}

// Merges the warps' results for one query head into the split's partial output and LSE. `scale`
// is that of the cached values.
inline void merge_warps(float4* values, float* lse, const Shared& shared, int column, float scale) {
  float new_max = -1e30f, row_sum = 0, weights[kSplitWarps];
  for (const auto& warp : shared.warps) new_max = fmaxf(new_max, warp.result.row_max[column]);
#pragma unroll
  for (int i = 0; i < kSplitWarps; ++i) {
    weights[i] = two_to(shared.warps[i].result.row_max[column] - new_max);
    row_sum += weights[i] * shared.warps[i].result.row_sum[column];
  }
  const float inverse_sum = __fdividef(scale, row_sum);
  for (int quad = threadIdx.x % kWarp; quad < kWidth / 4; quad += kWarp) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kSplitWarps; ++i) {
      const float* acc = shared.warps[i].result.acc[column];
      const float4 loaded = reinterpret_cast<const float4*>(acc)[quad];
      const float weight = weights[i] * inverse_sum;
      sum = {sum.x + loaded.x * weight, sum.y + loaded.y * weight,
             sum.z + loaded.z * weight, sum.w + loaded.w * weight};
    }
    values[quad] = sum;
  }
  if (threadIdx.x % kWarp == 0) *lse = new_max + __log2f(row_sum);
}

// The grid is (KV head x tile of its query heads, sequence, split). `scale` includes the factor
// log2(e), because the softmax is computed in base 2.
extern "C" __global__ void __launch_bounds__(kSplitWarps * kWarp, 2) split_kv(
    float4* partials, float* lses, const u16* q, int q_row, int q_head,
    const uint4* keys, const uint4* values, float k_scale, float v_scale,
    const int* block_tables, int table_stride, const int* positions,
    const float* q_gains, float eps, const float* frequencies, float scale) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle tells the compiler that all lanes have the same value.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int kv_head = blockIdx.x / kTiles, in_group = blockIdx.x % kTiles * kColumns;
  const int first_head = kv_head * kGroup + in_group, heads = min(kGroup - in_group, kColumns);
  const int row = blockIdx.y, split = blockIdx.z, position = positions[row];
  const Splits splits(position, gridDim.z);
  const int first = splits.first_page + split * splits.pages_per_split;
  const int end = min(first + splits.pages_per_split, splits.end_page);
  if (first >= end) return await_previous_kernel();

  const int head_start = kv_head * kPage * kCachedPieces;
  const Pages pages = {keys + head_start, values + head_start,
                       block_tables + i64(row) * table_stride, first + warp, end, position};
  // The first pages are fetched before the previous kernel has ended. That is safe for all but the
  // sequence's last page, which the previous decode step may still be writing.
  const bool fetches_last_page =
      pages.count() <= kStages && pages.table_index(pages.count() - 1) == splits.end_page - 1;
  const NormRope norm_rope(q_gains, eps, frequencies, position, query_factor(position));
  if (fetches_last_page) await_previous_kernel();
  Softmax::start(shared.warps[warp].ring, pages);
  await_previous_kernel();
  admit_next_kernel();

  for (int column = warp; column < kColumns; column += kSplitWarps) {
    float query[kPerLane] = {};
    if (column < heads) norm_rope(query, Heads{q, q_row, q_head}.at(row, first_head + column));
    hadamard(query, 1);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      shared.queries[column][NormRope::index(i)] = as_operand(narrow(query[i]));
  }
  __syncthreads();

  Softmax softmax;
  softmax.run(shared.warps[warp].ring, pages, shared.queries, kFp8 ? scale * k_scale : scale);
  store_result(shared.warps[warp].result, softmax);
  __syncthreads();
  for (int column = warp; column < heads; column += kSplitWarps) {
    const i64 index = (i64(row) * kHeads + first_head + column) * gridDim.z + split;
    merge_warps(partials + index * (kWidth / 4), lses + index, shared, column, kFp8 ? v_scale : 1);
  }
}
