// What one block of the GEMM works on, and its shared memory. The macros are the tactic.
#pragma once
#include "weight_only/layout.cuh"

constexpr int kTokens = TOKENS;
constexpr int kRowWarps = ROW_WARPS;      // warps side by side along the outputs,
constexpr int kWarpTiles = WARP_TILES;    //   and the tiles of each
constexpr int kDepthWarps = DEPTH_WARPS;  // warps side by side along the inputs,
constexpr int kWarpChunks = WARP_CHUNKS;  //   and the chunks of each in a stage
constexpr int kSplit = SPLIT;             // blocks of a cluster, which divide the inputs
constexpr int kResident = RESIDENT;       // blocks on an SM
constexpr int kStages = STAGES;           // of the ring
constexpr bool kWgmma = WGMMA;

constexpr int kTiles = kRowWarps * kWarpTiles, kRows = kTiles * kTileRows;
constexpr int kStageChunks = kDepthWarps * kWarpChunks, kStageSlabs = kStageChunks / kSlabChunks;
constexpr int kConsumers = kRowWarps * kDepthWarps * kWarp, kProducers = 4 * kWarp;
static_assert(kStageChunks % kSlabChunks == 0);

// For a token or two, every block norms the whole of x itself and keeps it. That beats a launch.
constexpr int kNormedInputs = NORMED_INPUTS;  // or 0
constexpr int kXStages =
    kNormedInputs ? divide_up(kNormedInputs, kStageChunks * kChunkInputs) : kStages;

struct Operands {
  const Slab* weights;
  const float* row_scales;
  int tiles, inputs;  // the inputs rounded up to whole pieces
  const uint4* x;
  int x_stride, tokens;  // the stride in pieces
  const float4* gains;
  float eps;

  // The last block repeats the last tile rather than read past it.
  int clamp(int tile) const { return min(tile, tiles - 1); }
};

struct Ring {
  uint4 x[kXStages][kStageChunks][kTokens][kChunkPieces];  // swizzled, as mma.cuh describes
  Slab weights[kStages][kTiles][kStageSlabs];
};

struct Shared {
  union {
    Ring ring;
    float sums[kDepthWarps][kTokens][kRows + 4];  // afterwards; the 4 spread them over the banks
  };
  Barrier full[kStages], empty[kStages];
  float squares[kNormedInputs ? kTokens : 1][kConsumers / kWarp];

  uint4& piece(int stage, int chunk, int token, int piece) {
    return ring.x[stage][chunk][token][piece ^ token % 8];
  }
};
static_assert(sizeof(Shared) <= SHARED);

// This block's share. Neighbours take the same weights for other tokens, and meet them in L2.
struct Work {
  int rank, first_token, tokens, first_tile, first_chunk, stages;

  explicit Work(const Operands& given) {
    const u32 cluster = blockIdx.x / kSplit, token_blocks = divide_up(given.tokens, kTokens);
    const int all_stages = divide_up(given.inputs, kStageChunks * kChunkInputs);
    rank = blockIdx.x % kSplit;
    first_token = cluster % token_blocks * kTokens;
    tokens = min(given.tokens - first_token, kTokens);
    first_tile = cluster / token_blocks * kTiles;
    first_chunk = all_stages * rank / kSplit * kStageChunks;
    stages = all_stages * (rank + 1) / kSplit - all_stages * rank / kSplit;
  }

  int chunk_of(int stage) const { return first_chunk + stage * kStageChunks; }
  int slab_of(int stage) const { return u32(chunk_of(stage)) / kSlabChunks; }
};
