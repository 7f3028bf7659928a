// A warpgroup that attends with 64 rows, by an online softmax over the block's tiles.
//
// The exponentials take half as long as the products, and must not leave the tensor cores idle.
// Three warpgroups keep them busy without help. Where the registers allow only two, they work as in
// FlashAttention-3 (Shah et al., 2024): a tile's softmax runs beside the previous tile's product
// with the values, and the warpgroups take turns at the tensor cores.
#pragma once
#include "prefill_products.cuh"

class Consumer {
  static constexpr int kThreadPieces = kGroupRows * kHeadPieces / kGroupThreads;

  Shared& shared;
  const Work& work;
  const int group;    // among the consumers
  const float scale;  // it includes log2(e), because the softmax is computed in base 2

  // A lane has a part of two rows. The maximum starts finite, since a tile may be all masked and
  // the difference of two infinities is NaN.
  float row_max[2] = {-1e30f, -1e30f}, row_sum[2] = {};
  Sums sums = {};

 public:
  Consumer(Shared& shared, const Work& work, int group, float scale)
      : shared(shared), work(work), group(group), scale(scale) {}

  // Starts each row's softmax as if it had seen a token with its head's sink logit, and a value of
  // zero. The maximum is kept unscaled, and the row's four lanes each hold a part of its sum.
  void start_with_sinks(const float* sinks) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float logit = sinks[work.head_of(own_row(i))] * kLog2E;
      row_max[i] = fmaxf(row_max[i], __fdividef(logit, scale)), row_sum[i] = 0.25f;
    }
  }

  void load_queries(const uint4* queries) {
    for_each_piece([&](int, int row, int nth, uint4& piece) {
      copy_async(&piece, queries + work.index_of(row) * kHeadPieces + nth, row < work.end_row);
    });
    await_copies();
    if constexpr (Operand::kIsBfloat16 != Value::kIsBfloat16) {
      for_each_piece([](int, int, int, uint4& q) {
        q = {as_operand(q.x), as_operand(q.y), as_operand(q.z), as_operand(q.w)};
      });
    }
    fence_async_proxy();
    sync_group();
  }

  void attend() {
    if constexpr (kConsumers == 2) attend_in_turns();
    else attend_tile_by_tile();
  }

  // Turns the sums into results, for values that were cached with that scale.
  void normalize(float value_scale) {
    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      row_sum[i] = over_row(row_sum[i], [](float a, float b) { return a + b; });
      factors[i] = row_sum[i] > 0 ? __fdividef(value_scale, row_sum[i]) : 0;
    }
    scale_sums(factors);
  }

  // The results pass through shared memory, so that they leave in whole pieces.
  void store_results(uint4* out, const Gate& gate) {
    sync_group();  // no wgmma reads the queries any more
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      Block block;
      round_to<Value>(block, sums + 2 * step);
      store_block(own_block(step), block);
    }
    sync_group();
    uint4 gates[kThreadPieces];  // all are asked for before the first is used
    for_each_piece([&](int i, int row, int nth, uint4&) {
      const int real_row = min(row, work.end_row - 1);
      gates[i] = gate.load(work.token_of(real_row), work.head_of(real_row), nth);
    });
    for_each_piece([&](int i, int row, int nth, uint4& piece) {
      Eight y;
      unpack(y, piece);
      if (row < work.end_row) out[work.index_of(row) * kHeadPieces + nth] = gate.apply(y, gates[i]);
    });
  }

  // Stores this split's results and their log-sum-exps (LSEs). `skipped` rows of the batch, those
  // of its decodes, have none.
  void store_partials(float* partials, float* lses, i64 skipped, int splits) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (own_row(i) >= work.end_row) continue;
      const i64 index = (work.index_of(own_row(i)) - skipped) * splits + work.split;
      lses[index] = row_sum[i] > 0 ? row_max[i] * scale + __log2f(row_sum[i]) : -3e38f;
#pragma unroll
      for (int j = i; j < kWidth / 4; j += 2)
        reinterpret_cast<float2&>(partials[index * kWidth + column_of(j)]) = pair_of(sums, j);
    }
  }

 private:
  void attend_tile_by_tile() {
#pragma unroll 1
    for (int nth = 0; nth < work.tiles; ++nth) {
      Scores scores;
      Probabilities p;
      float rescale[2];
      start_scores(scores, shared.rows[group], await_tile(0, nth));
      await_scores<0>(scores, nth);
      exponentiate(scores, rescale, nth);
      round(p, scores);
      rescale_sums(rescale);
      start_sums(sums, p, await_tile(1, nth));
      await_sums(p, nth);
    }
  }

  void attend_in_turns() {
    Scores scores;
    Probabilities p;
    float rescale[2];
    if (group == 1) pass_turn();
    start_scores(scores, shared.rows[group], await_tile(0, 0));
    await_scores<0>(scores, 0);
    exponentiate(scores, rescale, 0);
    round(p, scores);
#pragma unroll 1
    for (int nth = 1; nth < work.tiles; ++nth) {
      const Tile<kKeys>& keys = await_tile(0, nth);
      await_turn();
      start_scores(scores, shared.rows[group], keys);
      start_sums(sums, p, await_tile(1, nth - 1));
      pass_turn();
      await_scores<1>(scores, nth);
      exponentiate(scores, rescale, nth);
      // The assembler would move `await_sums` before the exponentials, and so end the overlap. This
      // wait stops it: the tile is here and no sum is negative, but it cannot know that.
      await_tile(1, nth - (row_sum[0] + row_sum[1] < 0 ? 3 : 1));
      await_sums(p, nth - 1);
      round(p, scores);
      rescale_sums(rescale);
    }
    if (group == 0) await_turn();  // the last one that the other group has passed on
    start_sums(sums, p, await_tile(1, work.tiles - 1));
    await_sums(p, work.tiles - 1);
  }

  // Each waits for its product with the nth tile, and hands the tile back to its producer.
  template <int LATER_PRODUCTS>
  void await_scores(Scores& scores, int nth) {
    await_wgmmas<LATER_PRODUCTS>();
    pin(scores);
    release_tile(0, nth);
  }
  void await_sums(Probabilities& p, int nth) {
    await_wgmmas<0>();
    pin(sums), pin(p);
    release_tile(1, nth);
  }

  static int first_line() { return threadIdx.x % kGroupThreads / kWarp * 16; }
  int own_row(int i) const {
    return work.first_row + group * kGroupRows + first_line() + row_of(i);
  }

  // What a lane gives to ldmatrix or stmatrix for the warp's rows, from column 16 * step on.
  uint4* own_block(int step) {
    const int lane = threadIdx.x % kWarp;
    return &shared.rows[group].piece(first_line() + lane % 16, 2 * step + lane / 16);
  }

  // Visits this thread's share of the group's rows: (count so far, row, piece of it, its place).
  template <class Visit>
  void for_each_piece(Visit visit) {
    u32 thread = threadIdx.x % kGroupThreads;
    pin(thread);  // Otherwise the queries' addresses stay in registers until the end.
#pragma unroll
    for (int i = 0; i < kThreadPieces; ++i) {
      const u32 nth = thread % kHeadPieces;
      const u32 line = i * (kGroupThreads / kHeadPieces) + thread / kHeadPieces;
      visit(i, work.first_row + group * kGroupRows + line, nth, shared.rows[group].piece(line, nth));
    }
  }

  // `kind` is 0 for keys and 1 for values.
  const Tile<kKeys>& await_tile(int kind, u32 nth) {
    shared.handshakes[kind][nth % kStages].full.wait(nth / kStages % 2);
    return shared.tiles[kind][nth % kStages];
  }
  void release_tile(int kind, u32 nth) {
    shared.handshakes[kind][nth % kStages].empty.arrive(threadIdx.x % kWarp == 0);
  }

  // Named barriers from 1 on: one for each group's turn, and then one for each group alone.
  void await_turn() const { sync_some(1 + group, 2 * kGroupThreads); }
  void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" :: "r"(1 + (group ^ 1)), "n"(2 * kGroupThreads) : "memory");
  }
  void sync_group() const { sync_some(1 + kConsumers + group, kGroupThreads); }

  template <class Combine>
  static float over_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
    return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
  }

  void mask(Scores& scores, int nth) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = work.position_of(own_row(i)), first = work.first_key(nth) + column_of(0);
      const int newest = position - first, oldest = window_start(position) - first;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        const int key = j / 2 * 8 + j % 2;
        if (key > newest || (kWindow > 0 && key < oldest))
          scores[j / 2][2 * i + j % 2] = __int_as_float(0xff800000);  // minus infinity
      }
    }
  }

  // Turns scores into unnormalized probabilities. Earlier sums must be multiplied by `rescale`.
  void exponentiate(Scores& scores, float (&rescale)[2], int nth) {
    if (!work.is_whole(nth)) mask(scores, nth);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float most = row_max[i];
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) most = fmaxf(most, scores[j / 2][2 * i + j % 2]);
      most = over_row(most, [](float a, float b) { return fmaxf(a, b); });
      rescale[i] = two_to((row_max[i] - most) * scale);
      row_max[i] = most, row_sum[i] *= rescale[i];
      const float shift = -most * scale;
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) {
        float& score = scores[j / 2][2 * i + j % 2];
        row_sum[i] += score = two_to(fmaf(score, scale, shift));
      }
    }
  }

  static void round(Probabilities& p, Scores& scores) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) round_to<Operand>(p[step], scores + 2 * step);
    pin(p);
  }

  // In a long context, few tiles raise a maximum.
  void rescale_sums(const float (&rescale)[2]) {
    if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) scale_sums(rescale);
    pin(sums);
  }

  void scale_sums(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i / 4][i % 4] *= factors[i % 4 / 2];
  }
};
