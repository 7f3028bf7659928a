// N, O and S, chunk after chunk. A team of four warps keeps 64 rows of the memory in registers.
//
// It works on the transposes of N and O, so that every product's result is the next one's left
// operand and never leaves the registers.
#pragma once
#include "convolve_values.cuh"
#include "stages.cuh"

struct Scanner {
  Shared& shared;
  int warp;  // among the head's eight
  ValueConvolution convolve;
  Sums memory[2];

  void run(const Sequence& sequence, float* head) {
    const auto cell = [&](int i) -> float2& {
      return reinterpret_cast<float2&>(head[(16 * warp + row_of(i)) * kHeadWidth + column_of(i)]);
    };
#pragma unroll
    for (int i = 0; i < 32; ++i)
      pair_of(memory[i / 16], i % 16) = sequence.start ? cell(i) : float2{};
    Cursor<kStages> at;
#pragma unroll 1
    for (int done = 0; done < sequence.count; done += kChunk, at.advance()) {
      shared.full[at.stage].wait(at.parity);
      scan(shared.stages[at.stage], shared.since_start[at.stage], shared.until_end[at.stage]);
      shared.scanned[at.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) cell(i) = pair_of(memory[i / 16], i % 16);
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
    Block before[8], surprises[4], corrections[4], faded[4];
    Sums n, o;

    round_all(before, memory);
    const float decay = since_start[kChunk - 1];
#pragma unroll
    for (int i = 0; i < 64; ++i) memory[i / 32][i / 4 % 8][i % 4] *= decay;
    pin(memory);
    open_wgmmas();
    times_transpose<Value>(n, before, stage.key + kK);
    times_transpose<Value>(o, before, stage.key + kQ);
    commit_wgmmas();
#pragma unroll
    for (int j = 0; j < 4; ++j) load_flipped(surprises[j], values.transposed_block(j, warp % 4));
    convolve(surprises);
    pin(surprises);

    await_wgmmas<0>();
    pin(n), pin(o);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 v = Value::unpack(surprises[i / 4][i % 4]), recalled = pair_of(n, i);
      const float2 left = reinterpret_cast<const float2&>(since_start[column_of(i)]);
      surprises[i / 4][i % 4] = Value::pack(v.x - recalled.x * left.x, v.y - recalled.y * left.y);
    }
    pin(surprises);
    open_wgmmas();
    times_transpose<Value>(n, surprises, stage.solved + kW);
    commit_wgmmas();
    scale_columns(o, since_start);

    await_wgmmas<0>();
    pin(n);
    round_all(corrections, &n);
    scale_columns(n, until_end);
    round_all(faded, &n);
    pin(o), pin(memory);
    open_wgmmas();
    times_transpose<Value>(o, corrections, stage.solved + kP, true);
    commit_wgmmas();
    add_times<Value>(memory[0], faded, stage.key[kK]);
    add_times<Value>(memory[1], faded, stage.key[kK + 1]);
    commit_wgmmas();

    await_wgmmas<1>();
    pin(o);
    round_all(surprises, &o);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      store_block<true>(values.transposed_block(j, warp % 4), surprises[j]);
    await_wgmmas<0>();
    pin(memory);
  }
};
