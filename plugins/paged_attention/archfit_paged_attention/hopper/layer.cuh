// The layer's shape, and how a context is divided into splits.
#pragma once
#include "approximate.cuh"
#include "ptx.cuh"

using Value = VALUE;

constexpr int kHeads = HEADS, kKvHeads = KV_HEADS, kGroup = kHeads / kKvHeads;
constexpr int kWidth = HEAD_WIDTH, kHeadPieces = kWidth / 8;  // a piece is 16 bytes
constexpr int kPage = 16;  // in tokens
constexpr int kSplitWarps = SPLIT_WARPS;
constexpr int kWindow = WINDOW;  // in tokens, the new one included; 0 means that there is none

// The oldest position that the token at `position` attends to.
inline int window_start(int position) { return kWindow ? max(position + 1 - kWindow, 0) : 0; }

// The splits of the tokens that a sequence had cached before this step, as ranges of its block
// table. They are computed on the device, so one CUDA graph serves every length.
struct Splits {
  int first_page, end_page, pages_per_split;

  // Each page of the range holds a token to attend to, so no split has an empty softmax. With a
  // window of one token there is no such page.
  Splits(int position, int max_splits)
      : first_page(window_start(position) / kPage),
        end_page(kWindow == 1 ? first_page : divide_up(max(position, 0), kPage)),
        pages_per_split(max(divide_up(end_page - first_page, max_splits), kSplitWarps)) {}

  int count() const { return divide_up(end_page - first_page, pages_per_split); }
};

// A strided view of shape [rows, heads, width].
struct Heads {
  const u16* values;
  i64 row_stride, head_stride;

  const u16* at(int row, int head) const { return values + row * row_stride + head * head_stride; }
};

inline float widen(u16 value) { return Value::unpack(value).x; }
inline u16 narrow(float value) { return Value::pack(value, 0); }
