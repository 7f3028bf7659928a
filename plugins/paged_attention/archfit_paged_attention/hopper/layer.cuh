// The layer's shape, and how a context is divided between `sweep`'s blocks.
#pragma once
#include "approximate.cuh"
#include "ptx.cuh"

using Value = VALUE;

constexpr int kHeads = HEADS, kKvHeads = KV_HEADS, kGroup = kHeads / kKvHeads;
constexpr int kWidth = HEAD_WIDTH, kHeadPieces = kWidth / 8;  // of a head; a piece is 16 bytes
constexpr int kPage = 16;                                // tokens
constexpr int kSweepWarps = SWEEP_WARPS;
constexpr int kWindow = WINDOW;  // in tokens, the new one included; 0 means that there is none

// The oldest position that the token at `position` attends to.
inline int window_start(int position) { return kWindow ? max(position + 1 - kWindow, 0) : 0; }

// The tokens that a sequence had before this step. It follows from the length on the device, so one
// captured launch serves every context.
struct Past {
  int first_page, end_page, part_pages;

  // Each page of the range holds a token to attend to, so no part has an empty softmax. With a
  // window of one token there is no such page.
  Past(int position, int most_parts)
      : first_page(window_start(position) / kPage),
        end_page(kWindow == 1 ? first_page : divide_up(max(position, 0), kPage)),
        part_pages(max(divide_up(end_page - first_page, most_parts), kSweepWarps)) {}

  int parts() const { return divide_up(end_page - first_page, part_pages); }
};

// A view [rows, heads, width].
struct Heads {
  const u16* values;
  i64 row_stride, head_stride;

  const u16* at(int row, int head) const { return values + row * row_stride + head * head_stride; }
};

inline float widen(u16 value) { return Value::unpack(value).x; }
inline u16 narrow(float value) { return Value::pack(value, 0); }
