// The layout of a packed matrix. In a bank one expert's tiles follow another's.
#pragma once
#include "qpn/decoders.cuh"

using Octet = Decoder::Octet;

constexpr int kStepOctets = kStep / 8, kPairs = kTile / 2;

// A column's codes of one step are one, two or four pieces of 16 bytes.
constexpr int kPieces = kStepOctets * sizeof(Octet) / sizeof(uint4);

// A tile's codes of one step. A warp loads 512 neighbouring bytes at a time.
struct Codes {
  uint4 pieces[kPieces][kTile];

  const Octet& octet(int column, int nth) const {
    constexpr int kEach = kStepOctets / kPieces;
    return reinterpret_cast<const Octet*>(&pieces[nth / kEach][column])[nth % kEach];
  }
};

struct Matrix {
  const Codes* codes;   // [tiles][steps]
  const u8* records;    // [tiles][groups][kGroupBytes]
  const float* scales;  // [tiles][kTile], or null
  const float* biases;  // likewise
  int tiles, steps, group_steps;

  int groups() const { return divide_up(steps, group_steps); }
  const Codes* codes_of(i64 tile) const { return codes + tile * steps; }
  const u8* records_of(i64 tile) const { return records + tile * groups() * kGroupBytes; }

  // What a column's sums are still to be multiplied by.
  float scale_of(i64 tile, int column) const {
    return Decoder::kUnit * (scales ? __ldg(scales + tile * kTile + column) : 1);
  }

  // A pair of outputs in float16, from their sums.
  u32 outputs(i64 tile, int pair, float2 sums) const {
    const auto output = [&](int column, float sum) {
      return fmaf(sum, scale_of(tile, column), biases ? __ldg(biases + tile * kTile + column) : 0);
    };
    return Float16::pack(output(2 * pair, sums.x), output(2 * pair + 1, sums.y));
  }
};

// A launch passes no struct, so these are a kernel's parameters for a matrix, and that matrix.
#define MATRIX_PARAMETERS                                                          \
  const Codes *codes, const u8 *records, const float *scales, const float *biases, \
      int tiles, int steps, int group_steps
#define MATRIX Matrix{codes, records, scales, biases, tiles, steps, group_steps}
