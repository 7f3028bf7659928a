// The layer's shape, and the part of a batch that one thread block works on.
//
// A row is one query head of one token. The heads that share a KV head are neighbouring rows, so a
// block reads each key once for all of them, and a single token can fill a product.
#pragma once
#include "ptx.cuh"

constexpr int kHeads = HEADS, kKvHeads = KV_HEADS, kGroup = kHeads / kKvHeads;
constexpr int kWidth = HEAD_WIDTH;
constexpr int kPage = PAGE_SIZE;  // in tokens
constexpr int kWindow = WINDOW;   // in tokens, the new one included; 0 means that there is none

constexpr int kWarps = WARPS;
constexpr int kBands = BANDS;  // of each warp; a band is the eight rows of one product
constexpr int kWarpRows = 8 * kBands, kBlockRows = kWarps * kWarpRows;
constexpr int kKeys = 32;  // in a tile: eight for each quad pair

// The oldest position that the token at `position` attends to.
inline int oldest_for(int position) { return kWindow ? max(position + 1 - kWindow, 0) : 0; }

// Neighbouring rows of one KV head of one sequence.
struct Rows {
  int start;  // the position of the sequence's first new token, or -1 if it is padding
  int first, end;

  int position(int row) const { return start + u32(row) / kGroup; }
  int first_position() const { return position(first); }
  int last_position() const { return position(end - 1); }

  Rows of_warp(int warp) const {
    const int own = first + warp * kWarpRows;
    return {start, own, min(own + kWarpRows, end)};
  }

  // Whether some row attends to some key of the tile that begins at `key`.
  bool see_any(int key) const {
    return first < end && key <= last_position() && key + kKeys > oldest_for(first_position());
  }

  // Whether every row attends to every key of that tile, so that it needs no mask.
  bool see_all(int key) const {
    return key + kKeys - 1 <= first_position() && key >= oldest_for(last_position());
  }
};

// The positions from `begin` up to `end`.
struct Span {
  int begin, end;

  // One of `splits` nearly equal shares of whole tiles, out of all that the rows attend to. It is
  // computed on the device, so one CUDA graph serves every length. A share may be empty.
  static Span split(const Rows& rows, int nth, int splits) {
    if (rows.start < 0) return {};
    const int begin = oldest_for(rows.first_position()), end = rows.last_position() + 1;
    const int tiles = divide_up(end - begin, kKeys);
    return {begin + tiles * nth / splits * kKeys,
            min(begin + tiles * (nth + 1) / splits * kKeys, end)};
  }
};
