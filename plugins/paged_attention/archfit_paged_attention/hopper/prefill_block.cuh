// What one block of the prefill kernel works on, and its shared memory.
//
// A row is one query head of one token. The heads that share a KV head are neighbouring rows, so a
// block reads each key once for all of them, and even a few tokens fill its products.
#pragma once
#include "layer.cuh"
#include "pieces.cuh"

constexpr int kGroupThreads = 4 * kWarp;  // a warpgroup
constexpr int kConsumers = CONSUMERS;     // warpgroups that multiply
constexpr int kGroupRows = 64, kRows = kConsumers * kGroupRows;
constexpr int kKeys = KEYS;  // in a tile
constexpr int kStages = 2;

// A matrix [LINES, kWidth] as wgmma reads it: panels of 64 columns, swizzled as mma.cuh describes.
template <int LINES>
struct Tile {
  static constexpr int kPanelPieces = LINES * 8;

  uint4 pieces[kWidth / 64 * kPanelPieces];

  static u32 index(u32 line, u32 nth) {
    return nth / 8 * kPanelPieces + line * 8 + (nth % 8 ^ line % 8);
  }
  uint4& piece(u32 line, u32 nth) { return pieces[index(line, nth)]; }
};

// The output gate, if the layer has one. Its heads begin on whole pieces.
struct Gate {
  Heads heads;

  uint4 load(int token, int head, int nth) const {
    return GATED ? reinterpret_cast<const uint4*>(heads.at(token, head))[nth] : uint4{};
  }

  static uint4 apply(Eight& y, uint4 loaded) {
    if constexpr (GATED) {
      Eight gates;
      unpack(gates, loaded);
#pragma unroll
      for (int i = 0; i < 8; ++i) y[i] *= sigmoid(gates[i]);
    }
    return pack(y);
  }
};

struct Handshake {
  Barrier full, empty;
};

struct Shared {
  Tile<kGroupRows> rows[kConsumers];  // the queries, and at the end the results
  Tile<kKeys> tiles[2][kStages];      // keys, then values
  Handshake handshakes[2][kStages];
};
static_assert(sizeof(Shared) <= SHARED);

// The grid is (block of rows x split, KV head, sequence). The last rows go first, because they have
// the most keys to attend to.
struct Work {
  int split, kv_head;
  int first_token, start;  // the sequence's first place in the batch, and in its context
  int first_row, end_row;
  int begin, end;  // the positions that some row attends to
  int first_tile, tiles;

  Work(const int* offsets, const int* starts, int sequence, int splits) {
    split = blockIdx.x % splits, kv_head = blockIdx.y;
    first_token = offsets[sequence], start = starts[sequence];
    first_row = (gridDim.x - 1 - blockIdx.x) / splits * kRows;
    end_row = min(first_row + kRows, (offsets[sequence + 1] - first_token) * kGroup);
    begin = window_start(position_of(first_row)), end = position_of(end_row - 1) + 1;
    const int all = divide_up(end, kKeys) - begin / kKeys;
    first_tile = begin / kKeys + all * split / splits;
    tiles = all * (split + 1) / splits - all * split / splits;
  }

  int position_of(int row) const { return start + row / kGroup; }
  int first_key(int nth) const { return (first_tile + nth) * kKeys; }
  i64 token_of(int row) const { return first_token + row / kGroup; }
  int head_of(int row) const { return kv_head * kGroup + row % kGroup; }
  i64 index_of(int row) const { return token_of(row) * kHeads + head_of(row); }

  // Whether every row attends to all keys of the nth tile, so that it needs no mask.
  bool is_whole(int nth) const {
    return first_key(nth) + kKeys - 1 <= position_of(first_row) &&
           first_key(nth) >= window_start(end - 1);
  }
};
