// What one block of the GEMM works on, and its shared memory. The macros are the tactic.
#pragma once
#include "rounding.cuh"

constexpr int kTokens = TOKENS;
constexpr int kStrips = STRIPS;  // each with a warp of every team
constexpr int kTeams = TEAMS;    // of warps, which take the steps in turn
constexpr int kSplit = SPLIT;    // blocks of a cluster that divide the steps,
constexpr bool kPaired = PAIRED; //   or whether two take the same weights for different tokens
constexpr int kStages = STAGES;  // of the ring, each for one step
constexpr bool kWgmma = WGMMA;
constexpr bool kBulk = BULK;     // whether the copy engine fills the ring
constexpr bool kPrefetches = PREFETCHES;  // whether L2 gets the weights that the ring cannot hold

constexpr int kCluster = kPaired ? 2 : kSplit, kParts = kSplit * kTeams;
constexpr int kQuads = kStrips * kStripQuads;
constexpr int kConsumers = kStrips * kTeams * kWarp, kProducers = PRODUCERS;
constexpr bool kByBlock = kScaling == Scaling::kByBlock;  // and so are the weights' scales
static_assert(kStages % kTeams == 0 && (!kPaired || kParts == 1 && kStrips == 2 * kPanelStrips));

// For a lone token, every block rounds x itself and keeps it. That beats a launch.
constexpr int kLoneInputs = LONE_INPUTS;  // or 0
constexpr int kLoneSteps = divide_up(kLoneInputs, kStepInputs);
using LoneQuantizer = RowQuantizer<kLoneInputs ? kLoneInputs : 1, NORMS, kConsumers>;

struct Operands {
  const Strip* weights;
  const float4* row_scales;
  const uint2* block_scales;  // of a quad of rows
  int panels, steps;
  const uint4* x;  // in lines, or a lone token's 16-bit values
  const float* x_scales;
  int tokens;
  RowSettings row;
};

// Scales have a place for each parity of a stage. While wgmmas run, a load from shared memory can
// take so long that its stage has been released and filled again. A fence would cost more.
struct Ring {
  Strip weights[kStages][kStrips];
#if !LONE_INPUTS
  Line x[kStages][kTokens];
  float x_scales[2][kStages][kTokens];
#endif
  alignas(16) uint2 block_scales[2][kStages][kByBlock ? kQuads : 2];
};

struct Shared {
  union {
    Ring ring;
    float4 sums[kTeams][kParts > 1 ? kTokens : 1][kQuads + 1];  // the 1 spreads them over the banks
  };
#if LONE_INPUTS
  Line lone_x[kLoneSteps + 1];  // not swizzled; wgmma reads on into the spare line
  float lone_scales[kLoneSteps];
  LoneQuantizer::Scratch scratch;
#endif
  Barrier full[kStages], empty[kStages];
};
static_assert(sizeof(Shared) <= SHARED);

// The tiles of the result that this block computes, one after another, and its steps of each.
// Blocks that run together take the same weights for other tokens, and meet them in L2. A tile that
// is divided into parts is the only one of its blocks, since their sums overwrite the ring.
class Work {
  int index, token_groups, tiles;

 public:
  int rank, first_step, steps;

  explicit Work(const Operands& given) : index(blockIdx.x / kCluster), rank(blockIdx.x % kCluster) {
    token_groups = divide_up(given.tokens, kTokens << kPaired);
    tiles = token_groups * divide_up(given.panels * kPanelStrips, kStrips);
    first_step = kPaired ? 0 : given.steps * rank / kSplit;
    steps = kPaired ? given.steps : given.steps * (rank + 1) / kSplit - first_step;
  }

  bool has_tile() const { return index < tiles; }
  void advance() { index = kParts > 1 ? tiles : index + gridDim.x / kCluster; }

  bool reads_weights_once() const { return token_groups == 1; }
  int first_strip() const { return u32(index) / token_groups * kStrips; }
  int token_block() const { return (u32(index) % token_groups << kPaired) + rank * kPaired; }
};
