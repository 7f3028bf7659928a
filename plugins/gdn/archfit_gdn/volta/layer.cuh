// The layer's shape, and the layouts that the solve and the scan share. prefill_kernels.py has the
// formulas, whose letters these kernels use.
//
// `steps` is [value head, row], with beta as the strength. `matrices` is [value head, row, 2,
// chunk]: a token's row of W, and then its row of P.
#pragma once
#include "chunk_scan.cuh"

constexpr int kKeyHeads = KEY_HEADS, kValueHeads = VALUE_HEADS, kGroup = kValueHeads / kKeyHeads;
constexpr int kKeySquares = KEY_DIM / kSide, kValueSquares = VALUE_DIM / kSide;

// A convolved row is [q | k | v]. These count pieces.
constexpr int kKeyPieces = KEY_DIM / 8, kOutPieces = kValueHeads * VALUE_DIM / 8;
constexpr int kKeysAt = kKeyHeads * kKeyPieces, kValuesAt = 2 * kKeysAt;
constexpr int kRowPieces = kValuesAt + kOutPieces;

struct QueriesAndKeys {
  FetchedSquares<kKeySquares> q, k;

  void fetch(const uint4* convolved, Tokens chunk, int key_head) {
    const uint4* corner = convolved + chunk.row * kRowPieces + key_head * kKeyPieces;
    q.fetch(corner, kRowPieces, chunk.count);
    k.fetch(corner + kKeysAt, kRowPieces, chunk.count);
  }
};
