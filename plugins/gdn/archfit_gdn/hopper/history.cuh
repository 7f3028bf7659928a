// A sequence's share of a step, and where the inputs of its convolution lie.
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

// Tokens count from the step's first. Those before it are in the ring.
struct History {
  const uint4* qkv;
  i64 stride;  // in pieces
  uint4* rings;
  const Sequence& sequence;

  const uint4* given(int nth) const { return qkv + (sequence.first_row + nth) * stride; }
  uint4* kept(int nth) const {
    return rings + (i64(sequence.slot) * kTaps + u32(sequence.start + nth) % kTaps) * kRowPieces;
  }

  // Puts a piece of one of the last tokens into the ring, once the ring's past has been read.
  void keep(int column, int back) const {
    const int nth = sequence.count - 1 - back;
    if (back < kTaps && nth >= 0) kept(nth)[column] = given(nth)[column];
  }
};
