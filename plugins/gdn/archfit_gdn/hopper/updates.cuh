// The updates that `verify` records, and how the kept ones are folded into the state.
#pragma once
#include "state.cuh"

constexpr int kDraftRows = DRAFT_ROWS;

// A band is a warp's 16 neighbouring rows of the state, in its registers. It takes two passes.
static_assert(kPassRows == 8 && kPasses == 2 && kDraftRows <= kWarps);

using Band = Cells[kPasses];

// The updates of one value head of one sequence. Only that head's block touches them.
struct Updates {
  float4 *keys, *values;  // [kDraftRows][kRowQuads]
  float* decays;

  Updates(float4* all_keys, float4* all_values, float* all_decays, int sequence, int head) {
    const i64 first = (i64(sequence) * kValueHeads + head) * kDraftRows;
    keys = all_keys + first * kRowQuads, values = all_values + first * kRowQuads;
    decays = all_decays + first;
  }

  void prefetch_kept(int kept) const {
    prefetch_bulk(keys, kept * kRowQuads * 16), prefetch_bulk(values, kept * kRowQuads * 16);
    prefetch(decays), prefetch(decays + kept - 1);
  }
};

struct KeptUpdates {
  float4 keys[kDraftRows][kRowQuads];
  __align__(16) float values[kDraftRows][kHeadWidth];
};

// The constructor starts copying the kept updates. After `await_copies` and a barrier, the block
// may fold them in, and overwrite the originals.
class Fold {
  KeptUpdates& copy;
  int kept;
  float decays;  // lane j has that of update j

 public:
  Fold(KeptUpdates& copy, const Updates& updates, int kept) : copy(copy), kept(kept) {
    const int lane = threadIdx.x % kWarp, j = threadIdx.x / kWarp;
    if (j < kept) {
      copy_async(&copy.keys[j][lane], updates.keys + j * kRowQuads + lane);
      copy_async(&copy.values[j][4 * lane], updates.values + j * kRowQuads + lane);
    }
    decays = lane < kept ? updates.decays[lane] : 1;
  }

  // Reads the warp's band, applies the updates, and writes it back.
  void operator()(Band& band, RegisterState& state) const {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) band[i % 2][i / 2] = state.read(i % 2, i / 2);
    if (!kept) return;
#pragma unroll 1
    for (int j = 0; j < kept; ++j) {
      const float decay = __shfl_sync(kAllLanes, decays, j);
      const float values[] = {copy.values[j][row_in(0)], copy.values[j][row_in(1)]};
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 key = copy.keys[j][quad_of(i)];
        for (int half = 0; half < 2; ++half) update(band[half][i], decay, values[half], key);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i)
      state.write(i / kQuads, i % kQuads, band[i / kQuads][i % kQuads]);
  }
};
