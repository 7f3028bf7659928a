// The ring through which a GEMV streams its weights, from sm_80 on. One warp fills it without
// waiting for the previous kernel, so that memory stays busy from one product into the next. It may
// also admit the next kernel before the previous one has ended.
// It takes the macros FIRST_AT_ONCE and LEAD.
#pragma once
#include "ptx.cuh"

struct Range {
  int first, count;
};

// This block's share of so many items. The first blocks take one more than the others.
inline Range even_share(u32 items) {
  const u32 each = items / gridDim.x, spare = items % gridDim.x;
  return {int(blockIdx.x * each + min(blockIdx.x, spare)), int(each + (blockIdx.x < spare))};
}

template <class Stage, int LENGTH, int CONSUMERS>
class WeightRing {
  static constexpr bool kIsBulk = __CUDA_ARCH__ >= 900;  // whether the copy engine fills it

  // Every load of an SM queues behind those that are under way. A whole ring of them would hold up
  // x, and the kernel that still computes it, for microseconds. So only this many
  // stages are under way at a time until the ring is full.
  static constexpr int kFirstAtOnce = FIRST_AT_ONCE;

  // The next kernel is admitted so many stages before our last load, so that its own follow on.
  static constexpr int kLead = LEAD;

  Stage stages[LENGTH];
  Barrier full[LENGTH], empty[LENGTH];

 public:
  // The whole block calls this.
  void init() {
    if (threadIdx.x < LENGTH) {
      full[threadIdx.x].init(kIsBulk ? 1 : kWarp);
      empty[threadIdx.x].init(CONSUMERS);
      if constexpr (kIsBulk) fence_async_proxy();
    }
    __syncthreads();
  }

  // The producer warp calls this. `load(stage, nth, copy)` calls copy(to, from, bytes) for each
  // part of the nth stage.
  template <class Load>
  void fill(int count, Load load) {
    if constexpr (kIsBulk)
      if (!elect()) return;
    Cursor<LENGTH> at;
#pragma unroll 1
    for (int i = 0; i < count; ++i, at.advance()) {
      if (i >= LENGTH) empty[at.stage].wait(at.parity ^ 1);
      else if (i >= kFirstAtOnce) full[i - kFirstAtOnce].wait(0);
      Barrier& arrived = full[at.stage];
      load(stages[at.stage], i, [&](void* to, const void* from, int bytes) {
        if constexpr (kIsBulk) {
          copy_bulk(to, from, bytes, arrived);
        } else {
          for (int piece = threadIdx.x % kWarp; piece < bytes / 16; piece += kWarp)
            copy_async(static_cast<uint4*>(to) + piece, static_cast<const uint4*>(from) + piece);
        }
      });
      if constexpr (kIsBulk) arrived.arrive(); else arrived.arrive_after_copies();
      if (i + 1 + kLead >= count) admit_next_kernel();
    }
    if constexpr (!kIsBulk) await_copies();
  }

  const Stage& await(Cursor<LENGTH> at) {
    full[at.stage].wait(at.parity);
    return stages[at.stage];
  }
  void release(Cursor<LENGTH> at) { release_stage(empty[at.stage]); }

  // Saves the fence where the loads have returned, as they have once their values were shuffled.
  void release_used(Cursor<LENGTH> at) { empty[at.stage].arrive(); }
};
