// The layer's shape, and how a context is divided between `sweep`'s blocks.
#pragma once
#include "approximate.cuh"
#include "ptx.cuh"

using Value = VALUE;

constexpr int kHeads = HEADS, kKvHeads = KV_HEADS, kGroup = kHeads / kKvHeads;
constexpr int kWidth = HEAD_WIDTH, kHeadPieces = kWidth / 8;  // of a head; a piece is 16 bytes
constexpr int kPage = 16;                                // tokens
constexpr int kSweepWarps = SWEEP_WARPS;

// The tokens that a sequence had before this step. It follows from the length on the device, so one
// captured launch serves every context.
struct Past {
  int pages, part_pages;

  Past(int position, int most_parts)
      : pages(divide_up(max(position, 0), kPage)),
        part_pages(max(divide_up(pages, most_parts), kSweepWarps)) {}

  int parts() const { return divide_up(pages, part_pages); }
};

// A view [rows, heads, width].
struct Heads {
  const u16* values;
  i64 row_stride, head_stride;

  const u16* at(int row, int head) const { return values + row * row_stride + head * head_stride; }
};

inline float widen(u16 value) { return Value::unpack(value).x; }
inline u16 narrow(float value) { return Value::pack(value, 0); }
