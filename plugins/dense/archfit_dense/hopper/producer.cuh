// The four warps that fill the ring.
//
// A whole ring of weights is asked for before the wait. The next kernel is let in only near the
// end, so that its first reads fill the gap between the two products.
#pragma once
#include "block.cuh"
#include "streaming.cuh"

struct Operands {
  const uint4 *weight, *x;
  int outputs, row_pieces, tokens, x_stride;  // the stride in pieces

  // Where the weight has a row of the blocks' order.
  const uint4* row(int nth) const {
    return weight + i64(kSwiglu ? nth / 2 + nth % 2 * (outputs / 2) : nth) * row_pieces;
  }
};

struct Producer {
  Shared& shared;
  const Operands& given;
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
  static constexpr int kAtOnce = kTeam / kStagePieces;  // lines
  static constexpr int kLeadSteps = 3;

  int line() const { return thread / kStagePieces; }
  int offset() const { return thread % kStagePieces; }
  int piece(int step) const { return work.first_piece + step * kStagePieces + offset(); }
  Chunk& chunk(int stage) const { return shared.ring[stage][offset() / kChunkPieces]; }
  int place(int line) const { return (thread ^ line) % kChunkPieces; }

  void load_weights(int stage, int step) const {
    const uint4* from = given.row(work.first_row + line()) + piece(step);
    const int stride = given.row_pieces * (kSwiglu ? kAtOnce / 2 : kAtOnce);
    const int rows = piece(step) < given.row_pieces ? given.outputs - work.first_row : 0;
#pragma unroll
    for (int first = 0; first < kRows; first += kAtOnce, from += stride) {
      const int row = first + line();
      copy_once(&chunk(stage).weights[row][place(row)], from, row < rows);
    }
  }

  void load_x(int stage, int step) const {
#pragma unroll
    for (int first = 0; first < kTokens; first += kAtOnce) {
      const int token = first + line();
      copy_async(&chunk(stage).x[token][place(token)],
                 given.x + i64(token) * given.x_stride + piece(step),
                 token < given.tokens && piece(step) < given.row_pieces);
    }
  }
};
