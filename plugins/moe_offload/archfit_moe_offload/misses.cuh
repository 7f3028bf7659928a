// What a lookup leaves for the fetches that follow it.
#pragma once
#include "ptx.cuh"

struct alignas(8) Miss {
  int expert, slot;
};

struct MissList {
  int count;
  Miss list[EXPERTS];
};

// The misses per launch, when they are fetched in `parts` launches. The last may get fewer, or
// none.
inline int misses_per_part(int count, int parts) { return divide_up(count, parts); }
