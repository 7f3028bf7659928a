// What `prepare` leaves for `scan`. prefill_kernels.py has the formulas.
#pragma once
#include "layer.cuh"
#include "tiles.cuh"

constexpr int kChunk = 64;        // tokens
constexpr int kTeam = 4 * kWarp;  // the threads of a wgmma

// Of each head, a token has a line in four planes: Q and K for a key head, and V, W and P for a
// value head. Lines are swizzled by their place in the chunk, so one copy makes a chunk a Tile.
enum KeyPlane { kQ = 0, kK = 2 };
enum ValuePlane { kV = 0, kW = 2, kP = 3 };
constexpr int kHeadPlanes = 4;

struct Prepared {
  uint4* lines;    // [key heads + value heads][4][rows][8]
  float2* decays;  // [value heads][rows]: exp(G), and exp(G[last] - G)
  i64 rows;

  uint4* line(int head, int plane, int row) const {
    return lines + ((head * kHeadPlanes + plane) * rows + row) * 8;
  }
  float2& decay(int head, int row) const { return decays[head * rows + row]; }
};

struct Sequence {
  int first_row, count, start, slot;

  Sequence(const int* offsets, const int* slots, const int* starts, int nth)
      : first_row(offsets[nth]), count(offsets[nth + 1] - first_row), start(starts[nth]),
        slot(slots[nth]) {}

  int row_of(int chunk) const { return first_row + chunk * kChunk; }
  int tokens_of(int chunk) const { return min(count - chunk * kChunk, kChunk); }
};
