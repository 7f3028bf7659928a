// A sequence's rows in a step, and the addresses of its convolution's inputs.
#pragma once
#include "layer.cuh"

constexpr int kChunk = 64;  // tokens

struct Sequence {
  int first_row, count, start, slot;

  Sequence(const int* offsets, const int* slots, const int* starts, int nth)
      : first_row(offsets[nth]), count(offsets[nth + 1] - first_row), start(starts[nth]),
        slot(slots[nth]) {}

  int row_of(int chunk) const { return first_row + chunk * kChunk; }
  int tokens_of(int chunk) const { return min(count - chunk * kChunk, kChunk); }
};

// Tokens are numbered from the sequence's first in this step. Earlier ones have negative numbers,
// and are in the conv state, which is a ring.
struct ConvInputs {
  const uint4* qkv;
  i64 stride;  // in pieces
  uint4* conv_states;
  const Sequence& sequence;

  const uint4* current(int nth) const { return qkv + (sequence.first_row + nth) * stride; }
  uint4* cached(int nth) const {
    return conv_states +
           (i64(sequence.slot) * kRing + u32(sequence.start + nth) % kRing) * kRowPieces;
  }

  // Saves a piece of one of the last tokens to the conv state. Call it only after the old state has
  // been read.
  void save(int column, int back) const {
    const int nth = sequence.count - 1 - back;
    if (back < kTaps && nth >= 0) cached(nth)[column] = current(nth)[column];
  }
};
