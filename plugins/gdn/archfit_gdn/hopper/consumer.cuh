// The consumers of `scan`, which compute N, O and S chunk by chunk. A warpgroup keeps 64 rows of
// the state in registers.
//
// They work on the transposes of N and O, so that every product's result is the next one's left
// operand and never leaves the registers.
#pragma once
#include "convolve_values.cuh"
#include "stages.cuh"

struct Consumer {
  Shared& shared;
  int warp;  // among the head's eight
  ValueConvolution convolve;
  Sums state[2];

  void run(const Sequence& sequence, float* head) {
    const auto cell = [&](int i) -> float2& {
      return reinterpret_cast<float2&>(head[(16 * warp + row_of(i)) * kHeadWidth + column_of(i)]);
    };
#pragma unroll
    for (int i = 0; i < 32; ++i)
      pair_of(state[i / 16], i % 16) = sequence.start ? cell(i) : float2{};
    Cursor<kStages> at;
#pragma unroll 1
    for (int done = 0; done < sequence.count; done += kChunk, at.advance()) {
      shared.full[at.stage].wait(at.parity);
      scan(shared.stages[at.stage], shared.since_start[at.stage], shared.until_end[at.stage]);
      shared.scanned[at.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) cell(i) = pair_of(state[i / 16], i % 16);
  }

 private:
  template <int BLOCKS>
  static void round_all(Block (&blocks)[BLOCKS], Sums* sums) {
#pragma unroll
    for (int j = 0; j < BLOCKS; ++j) round_to<Value>(blocks[j], sums[j / 4] + j % 4 * 2);
    pin(blocks);
  }

  void scan(Stage& stage, const float* since_start, const float* until_end) {
    Tile& values = stage.values[warp / 4];
    Block before[8], deltas[4], corrections[4], decayed[4];
    Sums n, o;

    round_all(before, state);
    const float decay = since_start[kChunk - 1];
#pragma unroll
    for (int i = 0; i < 64; ++i) state[i / 32][i / 4 % 8][i % 4] *= decay;
    pin(state);
    open_wgmmas();
    times_transpose<Value>(n, before, stage.key + kK);
    times_transpose<Value>(o, before, stage.key + kQ);
    commit_wgmmas();
#pragma unroll
    for (int j = 0; j < 4; ++j) load_flipped(deltas[j], values.transposed_block(j, warp % 4));
    convolve(deltas);
    pin(deltas);

    await_wgmmas<0>();
    pin(n), pin(o);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 v = Value::unpack(deltas[i / 4][i % 4]), predicted = pair_of(n, i);
      const float2 left = reinterpret_cast<const float2&>(since_start[column_of(i)]);
      deltas[i / 4][i % 4] = Value::pack(v.x - predicted.x * left.x, v.y - predicted.y * left.y);
    }
    pin(deltas);
    open_wgmmas();
    times_transpose<Value>(n, deltas, stage.solved + kW);
    commit_wgmmas();
    scale_columns(o, since_start);

    await_wgmmas<0>();
    pin(n);
    round_all(corrections, &n);
    scale_columns(n, until_end);
    round_all(decayed, &n);
    pin(o), pin(state);
    open_wgmmas();
    times_transpose<Value>(o, corrections, stage.solved + kP, true);
    commit_wgmmas();
    add_times<Value>(state[0], decayed, stage.key[kK]);
    add_times<Value>(state[1], decayed, stage.key[kK + 1]);
    commit_wgmmas();

    await_wgmmas<1>();
    pin(o);
    round_all(deltas, &o);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      store_block<true>(values.transposed_block(j, warp % 4), deltas[j]);
    await_wgmmas<0>();
    pin(state);
  }
};
