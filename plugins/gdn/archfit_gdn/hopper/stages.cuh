// The shared memory of `scan`.
#pragma once
#include "prepared.cuh"

constexpr int kStages = 3;

struct Stage {
  Tile key[kKeyPlanes], solved[kSolvedPlanes];
  Tile values[2];  // V before its convolution, then O; a porter refills only what it has read
};

struct Shared {
  Stage stages[kStages];
  float since_start[kStages][kChunk], until_end[kStages][kChunk];  // the two decays
  Barrier full[kStages], scanned[kStages];

  // The rest is the porters', for even and for odd chunks.
  uint4 z[2][kChunk * kHeadPieces / kTeam][kTeam];  // a thread reads only those that it fetched
  float4 their_squares[2][kChunk / 4];
  Barrier traded[2];
};
static_assert(sizeof(Shared) <= SHARED);
