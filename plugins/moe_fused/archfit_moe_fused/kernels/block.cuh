// What a block of the grouped product works on, and its shared memory. The macros are its tile.
#pragma once
#include "bank.cuh"
#include "group.cuh"

constexpr int kTokens = TOKENS;    // the most routes in a group
constexpr int kGranule = GRANULE;  // the product's width is a multiple of this
constexpr int kPanels = PANELS;    // each with four consumer warps
constexpr int kStageSlabs = STAGE_SLABS, kStageChunks = kStageSlabs * kSlabChunks;
constexpr int kStages = STAGES;
constexpr int kConsumers = kPanels * kPanelStrips * kWarp, kProducers = PRODUCER_WARPS * kWarp;
constexpr bool kWgmma = WGMMA;

struct Operands {
  Bank bank;
  const Group* groups;
  int max_groups;  // the length of `groups`
  const int* order;
  const uint4* x;  // [tokens] for gate and up, [routes] for down
  int x_stride, x_width;  // in pieces
  bool is_down;
  u16* out;  // [routes, all rows of the panels], or half as wide after a gate

  // If the stages do not divide the slabs, the last one starts early. The slabs that it repeats
  // then meet zeros in x.
  int stages() const { return divide_up(bank.slabs, kStageSlabs); }
  int first_slab(int stage) const { return min(stage * kStageSlabs, bank.slabs - kStageSlabs); }
};

struct Shared {
  uint4 x[kStages][kStageChunks][kTokens][kChunkPieces];  // swizzled, as mma.cuh describes
  Slab weights[kStages][kPanels][kStageSlabs][kPanelTiles];
  Barrier full[kStages], empty[kStages];

  uint4& piece(int stage, int chunk, u32 token, u32 piece) {
    return x[stage][chunk][token][piece ^ token % 8];
  }
};
static_assert(sizeof(Shared) <= SHARED);

// A work item: one group of routes times some panels of its expert.
struct WorkItem : Group {
  int first_panel;
};

// Hands out work items to the blocks round-robin. Blocks that run together share a group or an
// expert, and so share data in L2. Each group is prefetched one item early.
class WorkItems {
  const Operands& operands;
  const int per_group;
  int index = blockIdx.x;
  WorkItem ahead;

  void read() {
    const u32 nth = u32(index) / per_group;
    const int4 group = nth < operands.max_groups
                           ? __ldcg(reinterpret_cast<const int4*>(operands.groups + nth))
                           : int4{};
    ahead = {{group.x, group.y, group.z, group.w}, int(index - nth * per_group) * kPanels};
  }

 public:
  explicit WorkItems(const Operands& operands)
      : operands(operands), per_group(divide_up(operands.bank.panels, kPanels)) { read(); }

  bool has_next() const { return ahead.count; }
  const WorkItem& peek() const { return ahead; }
  WorkItem take() {
    const WorkItem item = ahead;
    index += gridDim.x;
    read();
    return item;
  }
};
