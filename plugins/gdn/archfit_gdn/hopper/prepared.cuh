// What `prepare` leaves for `scan`. prefill_kernels.py has the formulas.
#pragma once
#include "conv_inputs.cuh"
#include "tiles.cuh"

constexpr int kWarpgroup = 4 * kWarp;  // the four warps that issue a wgmma

// A plane is a [rows, 64] matrix of 16-bit values, and a line is one of its rows. A token has a
// line in four planes of each key head, and in two of each value head. Lines are swizzled by their
// place in the chunk, so one copy makes a chunk a Tile.
enum KeyPlane { kQ = 0, kK = 2, kKeyPlanes = 4 };
enum SolvedPlane { kW, kP, kSolvedPlanes };

struct Prepared {
  uint4* lines;    // [planes][rows][8]
  float2* decays;  // [value heads][rows]: exp(G), and exp(G[last] - G)
  i64 rows;

  uint4* key(int head, int plane, int row) const { return line(head * kKeyPlanes + plane, row); }
  uint4* solved(int head, int plane, int row) const {
    return line(kKeyHeads * kKeyPlanes + head * kSolvedPlanes + plane, row);
  }
  float2& decay(int head, int row) const { return decays[head * rows + row]; }

 private:
  uint4* line(int plane, int row) const { return lines + (plane * rows + row) * 8; }
};
