// One warp's online softmax over its team's share of a split's pages.
//
// The products are transposed, as K Q^T and V^T P^T, so that a warp's eight queries are the eight
// columns of an `mma`. A team is the warps that attend to the same pages with different queries. In
// a plain decode it is one warp. There is no producer: each team copies its own pages to shared
// memory with cp.async.
#pragma once
#include "page.cuh"
#include "splits.cuh"
#include "streaming.cuh"

constexpr int kStages = STAGES;  // how many pages a team's ring buffer holds
constexpr int kTeamWarps = TEAM_WARPS, kTeamThreads = kTeamWarps * kWarp;
constexpr int kColumns = 8, kSteps = kWidth / 16;

using Query = u16[kWidth + 8];  // the padding of 8 avoids bank conflicts

// The queries of a sequence's KV head are numbered by row, and within a row by query head.
inline int row_of_query(int query) { return kRows > 1 ? query / kGroup : 0; }

inline void sync_team() {
  if constexpr (kTeamWarps == 1) __syncwarp();
  else sync_some(1 + threadIdx.x / kTeamThreads, kTeamThreads);
}

// A stage's keys and its values are separate cp.async groups. Each is refilled with a later page as
// soon as it has been read.
struct Ring {
  Page keys[kStages], values[kStages];
};

// The pages that one team attends to, for one KV head: every kTeams-th entry of the sequence's
// block table, from `first` up to `end`. `nth` counts the team's own pages.
struct Pages {
  const uint4 *keys, *values;  // these point to the KV head's part of page 0
  const int* block_table;
  int first, end;
  int position;  // of the sequence's first row

  int count() const { return divide_up(end - first, kTeams); }
  int table_index(int nth) const { return first + nth * kTeams; }
  // The nth page's tokens that a row attends to are those from `skipped` up to `tokens`. Either
  // bound may lie outside the page.
  int tokens(int nth) const { return position - table_index(nth) * kPage; }
  int skipped(int nth, int row) const {
    return window_start(position + row) - table_index(nth) * kPage;
  }
  int id(int nth) const { return table_index(nth) < end ? block_table[table_index(nth)] : -1; }
  static i64 start_of(int id) { return i64(id) * (kKvHeads * kPage * kCachedPieces); }

  // Prefetches a page into L2. It is used for the page after those in the ring buffer, so that
  // memory stays busy while the team waits.
  void prefetch(int id) const {
    const u32 thread = threadIdx.x % kTeamThreads;
    if (PREFETCHES && id >= 0 && thread < 2)
      prefetch_once<sizeof(Page)>((thread ? values : keys) + start_of(id));
  }

  // Starts to copy a page. Tokens that are not attended to may be NaN in the cache, so they become
  // zeros. Past the last page an empty group is committed, which keeps the count of groups regular.
  void fetch(Page& page, const uint4* pool, int id, int nth) const {
    if (id >= 0) {
      const u32 thread = threadIdx.x % kTeamThreads;
      const uint4* from = pool + start_of(id) + thread;
#pragma unroll
      for (int i = 0; i < kPage * kCachedPieces; i += kTeamThreads) {
        const u32 piece = i % kCachedPieces + thread;  // counted from the start of a token
        const int token = i / kCachedPieces + piece / kCachedPieces;
        if (token >= kPage) break;  // The team's size need not divide the page's.
        uint4* to = page.piece(token, piece % kCachedPieces);
        const uint4* source = from + i;
        bool attended = token < tokens(nth);
        if constexpr (kWindow > 0) attended &= token >= skipped(nth, 0);
        copy_once(to, source, attended);
      }
    }
    commit_copies();
  }
};

// The running state. A lane holds that of two columns: 2 * (lane % 4) and the next one.
struct Softmax {
  // The maximum is in base 2. It starts finite, because the difference of two infinities is NaN.
  float row_max[2] = {-1e30f, -1e30f};
  float row_sum[2] = {};
  float acc[kSteps][4] = {};

  // Starts the copies that fill the ring buffer.
  static void start(Ring& ring, const Pages& pages) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      const int id = pages.id(i);
      pages.fetch(ring.keys[i], pages.keys, id, i);
      pages.fetch(ring.values[i], pages.values, id, i);
    }
    pages.prefetch(pages.id(kStages));
  }

  // `queries` are the warp's eight, and `first_query` is the number of the first of them.
  void run(Ring& ring, const Pages& pages, const Query* queries, int first_query, float scale) {
    u32 q[kSteps][2];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      q[i / 2][i % 2] = reinterpret_cast<const u32&>(queries[row_of(0)][query_column(i)]);
    Cursor<kStages> at;
#pragma unroll 1
    for (int nth = 0; nth < pages.count(); ++nth, at.advance()) {
      const int next = pages.id(nth + kStages), after_next = pages.id(nth + kStages + 1);
      Page &keys = ring.keys[at.stage], &values = ring.values[at.stage];
      Blocks blocks;
      float scores[2][4] = {};  // two accumulators, so that consecutive mmas are independent
      await_next_copy();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i % kLoadedSteps == 0) load_keys(blocks, keys, i / kLoadedSteps);
        mma<Operand>(scores + i % 2, blocks[i % kLoadedSteps], q[i][0], q[i][1]);
      }
      sync_team();
      pages.fetch(keys, pages.keys, next, nth + kStages);
      pages.prefetch(after_next);

      float p[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bool attended = row_of(i / 2) < pages.tokens(nth);
        if constexpr (kWindow > 0) {
          const int row = row_of_query(first_query + column_of(0) + i % 2);
          attended &= row_of(i / 2) >= pages.skipped(nth, row);
        }
        p[i] = attended ? (scores[0][i] + scores[1][i]) * scale : -3e38f;
      }
      update(p);
      const u32 p_low = flip(Operand::pack(p[0], p[1]));
      const u32 p_high = flip(Operand::pack(p[2], p[3]));
      await_next_copy();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i % kLoadedSteps == 0) load_values(blocks, values, i / kLoadedSteps);
        mma<Operand>(acc + i, blocks[i % kLoadedSteps], p_low, p_high);
      }
      sync_team();
      pages.fetch(values, pages.values, next, nth + kStages);
    }
    for (float& lane_sum : row_sum)
      lane_sum = over_rows(lane_sum, [](float a, float b) { return a + b; });
  }

 private:
  // Waits for the oldest cp.async group, which holds the keys or values that are read next.
  static void await_next_copy() {
    await_groups<2 * kStages - 1>();
    sync_team();
  }

  template <class Combine>
  static float over_rows(float value, Combine combine) {
#pragma unroll
    for (int distance = 4; distance < kWarp; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  // Turns scores into unnormalized probabilities, and rescales the state to the new maximum.
  void update(float (&p)[4]) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      const float new_max = fmaxf(row_max[j], over_rows(fmaxf(p[j], p[j + 2]), larger));
      const float rescale = two_to(row_max[j] - new_max);
      p[j] = two_to(p[j] - new_max), p[j + 2] = two_to(p[j + 2] - new_max);
      row_max[j] = new_max, row_sum[j] = row_sum[j] * rescale + p[j] + p[j + 2];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) acc[i][j] *= rescale, acc[i][j + 2] *= rescale;
    }
  }
};
