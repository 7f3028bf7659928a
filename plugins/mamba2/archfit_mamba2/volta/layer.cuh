// The layer's shape, and the layouts that both kernels share. scan_kernels.py has the formulas,
// whose letters these kernels use.
//
// `steps` is [head, row], with dt as the strength. `products` is float32 [group, row, chunk]: a
// token's row of C B'.
#pragma once
#include "chunk_scan.cuh"

constexpr int kGroups = KEY_HEADS, kHeads = VALUE_HEADS;
constexpr int kStateSquares = KEY_DIM / kSide, kHeadSquares = VALUE_DIM / kSide;

// A convolved row is [x | B | C]. These count pieces.
constexpr int kStatePieces = KEY_DIM / 8, kOutPieces = kHeads * VALUE_DIM / 8;
constexpr int kRowPieces = kOutPieces + 2 * kGroups * kStatePieces;

struct GroupInputs {
  FetchedSquares<kStateSquares> b, c;

  void fetch(const uint4* convolved, Tokens chunk, int group) {
    const uint4* corner = convolved + chunk.row * kRowPieces + kOutPieces + group * kStatePieces;
    b.fetch(corner, kRowPieces, chunk.count);
    c.fetch(corner + kGroups * kStatePieces, kRowPieces, chunk.count);
  }
};

// The index into `products`, as float4, of eight values of a group's chunk.
inline i64 product_index(int group, int rows, Tokens chunk, Place at) {
  return 2 * ((i64(group) * rows + chunk.row + at.row) * kSidePieces + at.piece);
}
