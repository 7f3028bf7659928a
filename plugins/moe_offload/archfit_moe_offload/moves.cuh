// What a lookup leaves for the fetches that follow it.
#pragma once
#include "ptx.cuh"

struct alignas(8) Move {
  int expert, slot;
};

struct Moves {
  int count;
  Move list[EXPERTS];
};

// Of moves that are fetched in `parts` launches. The last ones may get fewer, or none.
inline int moves_per_part(int count, int parts) { return divide_up(count, parts); }
