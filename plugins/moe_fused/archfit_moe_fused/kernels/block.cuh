// What a block of the grouped product works on, and its shared memory. The macros are its tile.
#pragma once
#include "bank.cuh"
#include "group.cuh"

constexpr int kTokens = TOKENS;    // routes of a group at most,
constexpr int kGranule = GRANULE;  //   and the step from one width of the product to the next
constexpr int kPanels = PANELS;    // each with four consumer warps
constexpr int kStageSlabs = STAGE_SLABS, kStageChunks = kStageSlabs * kSlabChunks;
constexpr int kStages = STAGES;
constexpr int kConsumers = kPanels * kPanelStrips * kWarp, kProducers = PRODUCER_WARPS * kWarp;
constexpr bool kWgmma = WGMMA;

struct Operands {
  Bank bank;
  const Group* groups;
  int room;  // for groups
  const int* order;
  const uint4* x;  // [tokens] for gate and up, [routes] for down
  int x_stride, x_width;  // in pieces
  bool is_down;
  u16* out;  // [routes, all rows of the panels], or half as wide after SwiGLU

  int stages() const { return bank.slabs / kStageSlabs; }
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

// A group times some panels of its expert.
struct Item : Group {
  int first_panel;
};

// The blocks take items in turn. Those that run together share a group or an expert, and so meet
// in L2. Each group is read one item early.
class Items {
  const Operands& given;
  const int per_group;
  int index = blockIdx.x;
  Item ahead;

  void read() {
    const u32 nth = u32(index) / per_group;
    const int4 group =
        nth < given.room ? __ldcg(reinterpret_cast<const int4*>(given.groups + nth)) : int4{};
    ahead = {{group.x, group.y, group.z, group.w}, int(index - nth * per_group) * kPanels};
  }

 public:
  explicit Items(const Operands& given)
      : given(given), per_group(divide_up(given.bank.panels, kPanels)) { read(); }

  bool are_left() const { return ahead.count; }
  const Item& peek() const { return ahead; }
  Item take() {
    const Item item = ahead;
    index += gridDim.x;
    read();
    return item;
  }
};
