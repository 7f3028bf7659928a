// The producer warpgroup, which fills the ring of stages in shared memory.
//
// It issues the loads for a whole ring of weights before it waits for the previous kernel. It lets
// the next kernel launch only near the end, so that that kernel's first loads fill the gap between
// the two GEMMs.
#pragma once
#include "block.cuh"
#include "streaming.cuh"

struct Operands {
  const uint4 *weight, *x;
  int outputs, row_pieces, tokens, x_stride;  // the stride in pieces

  // The address of a weight row, with gate and up rows numbered alternately for SwiGLU.
  const uint4* row(int nth) const {
    return weight + i64(kSwiglu ? nth / 2 + nth % 2 * (outputs / 2) : nth) * row_pieces;
  }
};

struct Producer {
  Shared& shared;
  const Operands& operands;
  const Work& work;
  u32 thread;

  void run() const {
    for (int i = 0; i < min(work.steps, kStages); ++i) load_weights(i, i);
    await_previous_kernel();

    Cursor<kStages> at;
#pragma unroll 1
    for (int i = 0; i < work.steps; ++i, at.advance()) {
      if (i >= kStages) {
        shared.empty[at.stage].wait(at.parity ^ 1);
        load_weights(at.stage, i);
      }
      load_x(at.stage, i);
      shared.full[at.stage].arrive_after_copies();
      if (i + kLeadSteps >= work.steps) admit_next_kernel();
    }
    await_copies();
  }

 private:
  static constexpr int kLinesPerPass = kWarpgroup / kStagePieces;  // lines
  static constexpr int kLeadSteps = 3;

  int line() const { return thread / kStagePieces; }
  int offset() const { return thread % kStagePieces; }
  int piece(int step) const { return work.first_piece + step * kStagePieces + offset(); }
  Chunk& chunk(int stage) const { return shared.ring[stage][offset() / kChunkPieces]; }
  int place(int line) const { return (thread ^ line) % kChunkPieces; }

  void load_weights(int stage, int step) const {
    const uint4* from = operands.row(work.first_row + line()) + piece(step);
    const int stride = operands.row_pieces * (kSwiglu ? kLinesPerPass / 2 : kLinesPerPass);
    const int rows = piece(step) < operands.row_pieces ? operands.outputs - work.first_row : 0;
#pragma unroll
    for (int first = 0; first < kRows; first += kLinesPerPass, from += stride) {
      const int row = first + line();
      copy_once(&chunk(stage).weights[row][place(row)], from, row < rows);
    }
  }

  void load_x(int stage, int step) const {
#pragma unroll
    for (int first = 0; first < kTokens; first += kLinesPerPass) {
      const int token = first + line();
      copy_async(&chunk(stage).x[token][place(token)],
                 operands.x + i64(token) * operands.x_stride + piece(step),
                 token < operands.tokens && piece(step) < operands.row_pieces);
    }
  }
};
