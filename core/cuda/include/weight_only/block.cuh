// What one block of the GEMM works on, and its shared memory. The macros are the tactic.
#pragma once
#include "weight_only/layout.cuh"

constexpr int kTokens = TOKENS;
constexpr int kRowWarps = ROW_WARPS, kWarpTiles = WARP_TILES;  // across the outputs
constexpr int kDepthWarps = DEPTH_WARPS, kWarpChunks = WARP_CHUNKS;  // along a stage's inputs
constexpr int kSplit = SPLIT;  // blocks of a cluster, which divide the inputs among them
constexpr int kStages = STAGES;
constexpr bool kWgmma = WGMMA;

constexpr int kTiles = kRowWarps * kWarpTiles, kRows = kTiles * kTileRows;
constexpr int kStageChunks = kDepthWarps * kWarpChunks;
constexpr int kConsumers = kRowWarps * kDepthWarps * kWarp, kProducers = 4 * kWarp;

// Every block norms its rows anew, which beats a launch only while they are few.
constexpr int kNormedTokens = kTokens <= NORMED_TOKENS ? kTokens : 0;

struct Shared {
  union {
    struct {
      uint4 x[kStages][kStageChunks][kTokens][kChunkPieces];  // swizzled, as mma.cuh describes
      Chunk weights[kStages][kTiles][kStageChunks];
    };
    float sums[kDepthWarps][kTokens][kRows + 4];  // afterwards; the 4 spread them over the banks
  };
  Barrier full[kStages], empty[kStages];
  float squares[kNormedTokens ? kNormedTokens : 1][kProducers / kWarp];

  uint4& piece(int stage, int chunk, int token, int piece) {
    return x[stage][chunk][token][piece ^ token % 8];
  }
};
static_assert(sizeof(Shared) <= SHARED);

// A position in the ring of stages.
struct Cursor {
  int stage = 0, parity = 0;

  void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// This block's share. Neighbours take the same weights for other tokens, and meet them in L2.
struct Work {
  int rank, first_token, tokens, first_tile, first_chunk, stages;

  Work(int rows, int inputs) {
    const u32 cluster = blockIdx.x / kSplit, token_blocks = divide_up(rows, kTokens);
    const int all_stages = divide_up(inputs, kStageChunks * kChunkInputs);
    rank = blockIdx.x % kSplit;
    first_token = cluster % token_blocks * kTokens;
    tokens = min(rows - first_token, kTokens);
    first_tile = cluster / token_blocks * kTiles;
    first_chunk = all_stages * rank / kSplit * kStageChunks;
    stages = all_stages * (rank + 1) / kSplit - all_stages * rank / kSplit;
  }
};
