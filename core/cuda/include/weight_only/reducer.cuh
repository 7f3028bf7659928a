// The end of a block's work. Its warps' sums meet in shared memory, where they are added to those
// of the other parts of the inputs in a fixed order, and leave as whole lines of the result.
#pragma once
#include "weight_only/block.cuh"
#include "weight_only/epilogue.cuh"

// Each consumer thread takes every so many quads of its block's portion of the cluster's.
class Reducer {
  static constexpr u32 kTokenQuads = kRows / 4;
  static constexpr int kParts = kSplit * kDepthWarps;
  static constexpr int kMost = divide_up(kTokens * kTokenQuads, kSplit * kConsumers);
  static constexpr int kAtOnce = kMost < 2 || kParts > 4 ? 1 : kMost < 4 || kParts > 2 ? 2 : 4;

  Shared& shared;
  const Work& work;
  const Epilogue& epilogue;
  u32 first, end;
  uint2 early_residual;

 public:
  // Before the product, which hides the wait for the residual if a thread has but one quad.
  Reducer(Shared& shared, const Work& work, const Epilogue& epilogue)
      : shared(shared), work(work), epilogue(epilogue) {
    const u32 quads = work.tokens * kTokenQuads, portion = divide_up(quads, kSplit);
    first = portion * work.rank + threadIdx.x;
    end = min(quads, portion * (work.rank + 1));
    if (kMost == 1 && epilogue.is_regular()) early_residual = fetch<true>(first);
  }

  void run() const {
    if constexpr (kSplit > 1) publish_to_cluster(); else sync_some(1, kConsumers);
    if (epilogue.is_regular()) finish<true, kAtOnce>(); else finish<false, 1>();
    // Others may still be reading our sums. Our own reads have ended, as each has fed a store.
    if constexpr (kSplit > 1) sync_cluster();
  }

 private:
  int token_of(u32 quad) const { return work.first_token + quad / kTokenQuads; }
  int output_of(u32 quad) const { return work.first_tile * kTileRows + quad % kTokenQuads * 4; }
  bool exists(u32 quad) const { return quad < end && epilogue.has(output_of(quad)); }

  template <bool REGULAR>
  uint2 fetch(u32 quad) const {
    return epilogue.fetch<REGULAR>(token_of(quad), output_of(quad), exists(quad));
  }

  float4 add_up(u32 quad, bool wanted) const {
    float4 total = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float* row = shared.sums[part % kDepthWarps][quad / kTokenQuads];
      const float4* place = reinterpret_cast<const float4*>(row) + quad % kTokenQuads;
      if constexpr (kSplit > 1) total += load_from_block(part / kDepthWarps, place, wanted);
      else total += *place;
    }
    return total;
  }

  template <bool REGULAR, int AT_ONCE>
  void finish() const {
#pragma unroll 1
    for (u32 quad = first; quad < end; quad += AT_ONCE * kConsumers) {
      uint2 residuals[AT_ONCE];
      float4 totals[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const u32 next = quad + i * kConsumers;
        residuals[i] = kMost == 1 && REGULAR ? early_residual : fetch<REGULAR>(next);
        totals[i] = add_up(min(next, end - 1), exists(next));
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const u32 next = quad + i * kConsumers;
        epilogue.finish<REGULAR>(token_of(next), output_of(next), exists(next), totals[i],
                                 residuals[i]);
      }
    }
  }
};
