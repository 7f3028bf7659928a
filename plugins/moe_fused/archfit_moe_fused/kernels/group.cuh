// Routes to one expert, as many as a block multiplies at once: `count` of the sorted ones.
#pragma once

struct alignas(16) Group {
  int expert, first, count;
  int is_alone;  // whether the expert has no other
};
