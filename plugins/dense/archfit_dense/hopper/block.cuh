// What one block works on, and its shared memory. The macros are a `GemmShape`.
#pragma once
#include "mma.cuh"

using Value = VALUE;

constexpr int kRows = ROWS;      // of the weight; for SwiGLU, gate and up rows alternate
constexpr int kTokens = TOKENS;  // the most rows that x may have
constexpr int kSplit = SPLIT;    // blocks of a cluster, which divide the inputs
constexpr int kStages = STAGES;  // of the pipeline, which is a ring in shared memory
constexpr bool kSwiglu = SWIGLU;

constexpr int kChunks = 2;        // of 64 inputs, in a stage
constexpr int kWarpgroup = 4 * kWarp;  // one of producers, and one of consumers
constexpr int kChunkPieces = 8, kStagePieces = kChunks * kChunkPieces;  // a piece is 16 bytes

struct Chunk {
  uint4 weights[kRows][kChunkPieces], x[kTokens][kChunkPieces];  // swizzled, as mma.cuh describes
};

struct Shared {
  union {
    Chunk ring[kStages][kChunks];
    float sums[kTokens][kRows + 4];  // Reuses the ring. The padding of 4 avoids bank conflicts.
  };
  Barrier full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) <= SHARED);

struct Work {
  int rank, first_row, first_piece, steps;

  explicit Work(int row_pieces)
      : rank(blockIdx.x % kSplit), first_row(blockIdx.x / kSplit * kRows) {
    const int all_steps = divide_up(row_pieces, kStagePieces);
    first_piece = all_steps * rank / kSplit * kStagePieces;
    steps = all_steps * (rank + 1) / kSplit - all_steps * rank / kSplit;
  }
};
