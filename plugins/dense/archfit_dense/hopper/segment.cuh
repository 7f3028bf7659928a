// A warp's share of the inputs in `gemv`: its values of x, and its ring of weights.
#pragma once
#include "pieces.cuh"
#include "streaming.cuh"

constexpr int kPieces = PIECES;  // of a lane
constexpr int kStages = STAGES;  // rows whose loads a warp has in flight

using Ring = uint4[kStages][kPieces][kWarp];  // a lane reads only those that it fetched

// Past a row's end, x and the weights are zeros.
class Segment {
  Ring& ring;
  int lane, first, row_pieces;
  Eight values[kPieces];

  int piece(int i) const { return first + i * kWarp; }
  bool has(int i) const { return piece(i) < row_pieces; }

 public:
  Segment(Ring& ring, int nth, int row_pieces)
      : ring(ring), lane(threadIdx.x % kWarp), first(nth * kPieces * kWarp + lane),
        row_pieces(row_pieces) {}

  void fetch(int stage, const uint4* row) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) copy_once(&ring[stage][i][lane], row + piece(i), has(i));
  }

  void load_gains(const float4* gains) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      load_eight(values[i], gains + 2 * min(piece(i), row_pieces - 1));
  }

  // Loads x. With gains it multiplies x by them, and returns the segment's sum of squares.
  template <bool HAS_GAINS>
  float load_x(const uint4* x) {
    uint4 raw[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) raw[i] = has(i) ? __ldcg(x + piece(i)) : uint4{};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Eight own;
      unpack(own, raw[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        squares += own[j] * own[j];
        values[i][j] = HAS_GAINS ? values[i][j] * own[j] : own[j];
      }
    }
    return HAS_GAINS ? warp_sum(squares) : 0;
  }

  // Returns the lane's part of the dot product with a row that has arrived.
  float dot(int stage) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Eight weights;
      unpack(weights, ring[stage][i][lane]);
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) sum += weights[j] * values[i][j];
      total += sum;
    }
    return total;
  }
};
