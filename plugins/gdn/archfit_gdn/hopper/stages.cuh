// The shared memory of `scan`.
#pragma once
#include "prepared.cuh"

constexpr int kStages = 3;

struct Stage {
  Tile key[kKeyPlanes], solved[kSolvedPlanes];
  // V before its convolution, then O. A producer thread refills only what it has read itself.
  Tile values[2];
};

struct Shared {
  Stage stages[kStages];
  float since_start[kStages][kChunk], until_end[kStages][kChunk];  // the two decays
  Barrier full[kStages], scanned[kStages];

  // The producers use the rest, which is double-buffered for even and odd chunks. A thread reads
  // only the pieces of z that it fetched.
  uint4 z[2][kChunk * kHeadPieces / kWarpgroup][kWarpgroup];
  float4 peer_squares[2][kChunk / 4];
  Barrier exchanged[2];
};
static_assert(sizeof(Shared) <= SHARED);
