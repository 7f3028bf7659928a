// Some routes to one expert: `count` of the sorted routes, from `first` on.
#pragma once

struct alignas(16) Group {
  int expert, first, count;
  int is_only;  // whether this is the expert's only group
};
