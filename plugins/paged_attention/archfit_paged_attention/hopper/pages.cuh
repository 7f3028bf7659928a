// One warp's online softmax over some pages, which it fetches itself.
//
// Tokens and head values are the rows of the products, and up to eight query heads their columns.
#pragma once
#include "blocks.cuh"
#include "layer.cuh"
#include "streaming.cuh"

constexpr int kStages = STAGES;  // pages that a warp has asked for
constexpr int kColumns = 8, kSteps = kWidth / 16;

using Page = Swizzled<kPage, kHeadPieces>;
using Queries = u16[kColumns][kWidth + 8];  // the 8 spread them over the banks

// Each half of a stage is a group of copies, and is refilled as soon as it has been read.
struct Ring {
  Page keys[kStages], values[kStages];
};

// Every kSweepWarps-th page of a sequence from `first` on, for one KV head.
struct Pages {
  const uint4 *keys, *values;  // the head's, in page 0
  const int* table;
  int first, end, position;

  int count() const { return divide_up(end - first, kSweepWarps); }
  int place(int nth) const { return first + nth * kSweepWarps; }
  // The nth page's tokens to attend to are those from `skipped` up to `tokens`. Either bound may
  // lie outside the page.
  int tokens(int nth) const { return position - place(nth) * kPage; }
  int skipped(int nth) const { return window_start(position) - place(nth) * kPage; }
  int id(int nth) const { return place(nth) < end ? table[place(nth)] : -1; }
  static i64 start_of(int id) { return i64(id) * (kKvHeads * kPage * kHeadPieces); }

  // The page after those in the ring, so that the memory stays busy while the warp waits.
  void prefetch(int id) const {
    const u32 lane = threadIdx.x % kWarp;
    if (PREFETCHES && id >= 0 && lane < 2)
      prefetch_once<sizeof(Page)>((lane ? values : keys) + start_of(id));
  }

  // Tokens that are not attended to may be NaN in the cache, so they become zeros.
  void fetch(Page& page, const uint4* pool, int id, int nth) const {
    if (id >= 0) {
      const u32 lane = threadIdx.x % kWarp;
      const uint4* from = pool + start_of(id) + lane;
#pragma unroll
      for (int i = 0; i < kPage * kHeadPieces; i += kWarp) {
        const int token = i / kHeadPieces + lane / kHeadPieces;
        uint4* to = page.piece(token, lane % kHeadPieces);
        const uint4* source = from + i;
        bool attended = token < tokens(nth);
        if constexpr (kWindow > 0) attended &= token >= skipped(nth);
        copy_once(to, source, attended);
      }
    }
    commit_copies();
  }
};

// A lane has the heads 2 * (lane % 4) and the next.
struct Softmax {
  float best[2] = {-1e30f, -1e30f};  // to the base 2; finite, so that no difference is NaN
  float mass[2] = {};
  float sums[kSteps][4] = {};

  static void start(Ring& ring, const Pages& pages) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      const int id = pages.id(i);
      pages.fetch(ring.keys[i], pages.keys, id, i);
      pages.fetch(ring.values[i], pages.values, id, i);
    }
    pages.prefetch(pages.id(kStages));
  }

  void run(Ring& ring, const Pages& pages, const Queries& queries, float scale) {
    u32 q[kSteps][2];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      q[i / 2][i % 2] = reinterpret_cast<const u32&>(queries[row_of(0)][column_of(2 * i)]);
    Cursor<kStages> at;
#pragma unroll 1
    for (int nth = 0; nth < pages.count(); ++nth, at.advance()) {
      const int next = pages.id(nth + kStages), later = pages.id(nth + kStages + 1);
      Page &keys = ring.keys[at.stage], &values = ring.values[at.stage];
      Block block;
      float scores[2][4] = {};  // two chains of products
      land();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        load_matrices(block, keys.block(0, i));
        mma<Value>(scores + i % 2, block, q[i][0], q[i][1]);
      }
      __syncwarp();
      pages.fetch(keys, pages.keys, next, nth + kStages);
      pages.prefetch(later);

      float shares[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bool attended = row_of(i / 2) < pages.tokens(nth);
        if constexpr (kWindow > 0) attended &= row_of(i / 2) >= pages.skipped(nth);
        shares[i] = attended ? (scores[0][i] + scores[1][i]) * scale : -3e38f;
      }
      weigh(shares);
      const u32 early = flip(Value::pack(shares[0], shares[1]));
      const u32 late = flip(Value::pack(shares[2], shares[3]));
      land();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        load_flipped(block, values.transposed_block(0, i));
        mma<Value>(sums + i, block, early, late);
      }
      __syncwarp();
      pages.fetch(values, pages.values, next, nth + kStages);
    }
    for (float& own : mass) own = over_rows(own, [](float a, float b) { return a + b; });
  }

 private:
  static void land() {
    await_groups<2 * kStages - 1>();
    __syncwarp();
  }

  template <class Combine>
  static float over_rows(float value, Combine combine) {
#pragma unroll
    for (int distance = 4; distance < kWarp; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  // From scores to shares, with all that came before brought to the new maximum.
  void weigh(float (&shares)[4]) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const auto larger = [](float a, float b) { return fmaxf(a, b); };
      const float peak = fmaxf(best[j], over_rows(fmaxf(shares[j], shares[j + 2]), larger));
      const float kept = two_to(best[j] - peak);
      shares[j] = two_to(shares[j] - peak), shares[j + 2] = two_to(shares[j + 2] - peak);
      best[j] = peak, mass[j] = mass[j] * kept + shares[j] + shares[j + 2];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) sums[i][j] *= kept, sums[i][j + 2] *= kept;
    }
  }
};
