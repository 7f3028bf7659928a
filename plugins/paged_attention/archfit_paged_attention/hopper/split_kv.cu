// The first decode kernel. A thread block attends with queries of one KV head to one split of the
// tokens that a sequence had cached before this step. For each query it stores a partial output and
// its log-sum-exp (LSE).
#include "norm_rope.cuh"
#include "online_softmax.cuh"

constexpr int kWarps = kTeams * kTeamWarps;
constexpr int kQueries = kRows * kGroup;  // of one KV head of one sequence
constexpr int kTileQueries = kTeamWarps * kColumns;  // those that a thread block has room for
constexpr int kTiles = divide_up(kQueries, kTileQueries);
constexpr int kTurns = divide_up(kTiles > 1 ? kTileQueries : kQueries, kWarps);  // to prepare them
constexpr int kMostRows = 8;  // the most tokens that any decode step adds to a sequence
static_assert(kRows <= kMostRows);

struct WarpResult {
  float acc[kColumns][kWidth + 4];  // the padding of 4 avoids bank conflicts
  float row_max[kColumns], row_sum[kColumns];
};

struct Shared {
  union {
    Ring ring;
    WarpResult results[kTeamWarps];  // they reuse the ring buffer once the team has finished
  } teams[kTeams];
  Query queries[kTileQueries];  // A column without a query holds anything, and affects no other.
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

// Merges the teams' results for the tile's nth query into the split's partial output and LSE.
// `scale` is that of the cached values.
inline void merge_teams(float4* values, float* lse, const Shared& shared, int nth, float scale) {
  const int warp = kTeamWarps > 1 ? nth / kColumns : 0, column = nth - warp * kColumns;
  float new_max = -1e30f, row_sum = 0, weights[kTeams];
  for (const auto& team : shared.teams)
    new_max = fmaxf(new_max, team.results[warp].row_max[column]);
#pragma unroll
  for (int i = 0; i < kTeams; ++i) {
    const WarpResult& result = shared.teams[i].results[warp];
    weights[i] = two_to(result.row_max[column] - new_max);
    row_sum += weights[i] * result.row_sum[column];
  }
  // A draft's window may begin after the split. Its output is then zero, and its LSE is -inf.
  const bool is_empty = kRows > 1 && kWindow > 0 && row_sum == 0;
  const float inverse_sum = is_empty ? 0 : __fdividef(scale, row_sum);
  for (int quad = threadIdx.x % kWarp; quad < kWidth / 4; quad += kWarp) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kTeams; ++i) {
      const float* acc = shared.teams[i].results[warp].acc[column];
      const float4 loaded = reinterpret_cast<const float4*>(acc)[quad];
      const float weight = weights[i] * inverse_sum;
      sum = {sum.x + loaded.x * weight, sum.y + loaded.y * weight,
             sum.z + loaded.z * weight, sum.w + loaded.w * weight};
    }
    values[quad] = sum;
  }
  if (threadIdx.x % kWarp == 0) *lse = new_max + __log2f(row_sum);
}

// The queries that this thread block attends with. `nth` counts them.
struct Tile {
  int kv_head = blockIdx.x / kTiles, first = blockIdx.x % kTiles * kTileQueries;
  int count = min(kQueries - first, kTileQueries);

  int row_in_sequence(int nth) const { return row_of_query(first + nth); }
  int row(int nth) const { return blockIdx.y * kRows + row_in_sequence(nth); }
  int head(int nth) const { return (kv_head - row_in_sequence(nth)) * kGroup + first + nth; }

  // The query that a warp prepares in one of its turns. Spare turns repeat the last one, since a
  // branch would keep the turns from overlapping.
  int prepared_by(int warp, int turn) const { return min(warp + turn * kWarps, count - 1); }
};

// The grid is (KV head x tile of its queries, sequence, split), so the tiles that read the same
// pages run at the same time. `scale` includes the factor log2(e), because the softmax is computed
// in base 2.
extern "C" __global__ void __launch_bounds__(kWarps * kWarp, RESIDENT_BLOCKS) split_kv(
    float4* partials, float* lses, const u16* q, int q_row, int q_head,
    const uint4* keys, const uint4* values, float k_scale, float v_scale,
    const int* block_tables, int table_stride, const int* positions,
    const float* q_gains, float eps, const float* frequencies, float scale) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle tells the compiler that all lanes have the same value.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int team = warp / kTeamWarps, in_team = warp % kTeamWarps;
  const Tile tile;
  const int sequence = blockIdx.y, split = blockIdx.z, position = positions[sequence * kRows];
  const Splits splits(position, gridDim.z);
  const int first = splits.first_page + split * splits.pages_per_split;
  const int end = min(first + splits.pages_per_split, splits.end_page);
  if (first >= end) return await_previous_kernel();

  const int head_start = tile.kv_head * kPage * kCachedPieces;
  const Pages pages = {keys + head_start, values + head_start,
                       block_tables + i64(sequence) * table_stride, first + team, end, position};
  NormRope norm_ropes[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int own = position + tile.row_in_sequence(tile.prepared_by(warp, turn));
    norm_ropes[turn] = NormRope(q_gains, eps, frequencies, own, query_factor(own));
  }
  // The first pages are fetched before the previous kernel has ended. That is safe unless they hold
  // the sequence's latest tokens, which the previous decode step may still be writing.
  if (pages.tokens(min(pages.count(), kStages) - 1) < kPage + kMostRows) await_previous_kernel();
  Softmax::start(shared.teams[team].ring, pages);
  await_previous_kernel();
  admit_next_kernel();

  NormRope::Input inputs[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int nth = tile.prepared_by(warp, turn);
    inputs[turn] = NormRope::load(Heads{q, q_row, q_head}.at(tile.row(nth), tile.head(nth)));
  }
  float queries[kTurns][kPerLane];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    norm_ropes[turn](queries[turn], inputs[turn]);
    hadamard(queries[turn], 1);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int nth = warp + turn * kWarps;
    if (nth >= kTileQueries) break;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      shared.queries[nth][NormRope::index(i)] = as_operand(narrow(queries[turn][i]));
  }
  __syncthreads();

  Softmax softmax;
  softmax.run(shared.teams[team].ring, pages, shared.queries + in_team * kColumns,
              tile.first + in_team * kColumns, kFp8 ? scale * k_scale : scale);
  store_result(shared.teams[team].results[in_team], softmax);
  __syncthreads();
  // Once teams have used barriers of their own, compute-sanitizer's racecheck reports the results
  // as racing across one barrier of the block, though not across two.
  if constexpr (kTeamWarps > 1) __syncthreads();
  for (int nth = warp; nth < tile.count; nth += kWarps) {
    const i64 index = (i64(tile.row(nth)) * kHeads + tile.head(nth)) * gridDim.z + split;
    merge_teams(partials + index * (kWidth / 4), lses + index, shared, nth, kFp8 ? v_scale : 1);
  }
}
