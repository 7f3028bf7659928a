// How decode divides a context into splits.
#pragma once
#include "layer.cuh"

constexpr int kRows = ROWS;  // of each sequence: its newest token, and any drafts
constexpr int kTeams = TEAMS;  // how many of a split's pages a thread block attends to at once

// The splits of the tokens that a sequence had cached before this step, as ranges of its block
// table. They are computed on the device, so one CUDA graph serves every length.
struct Splits {
  int first_page, end_page, pages_per_split;

  // `position` is that of the sequence's first row. Each page of the range holds a token that this
  // row attends to. With a window of one token there is no such page.
  Splits(int position, int max_splits)
      : first_page(window_start(position) / kPage),
        end_page(kWindow == 1 ? first_page : divide_up(max(position, 0), kPage)),
        pages_per_split(max(divide_up(end_page - first_page, max_splits), kTeams)) {}

  int count() const { return divide_up(end_page - first_page, pages_per_split); }
};
