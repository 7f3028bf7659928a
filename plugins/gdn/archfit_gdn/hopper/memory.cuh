// A head's memory as decode goes through it. A warp has neighbouring rows and takes a few in each
// pass, and a lane has some quads of one of those.
#pragma once
#include "bulk_store.cuh"
#include "layer.cuh"

constexpr int kWarps = WARPS, kRowLanes = ROW_LANES;
constexpr int kRowQuads = kHeadWidth / 4, kQuads = kRowQuads / kRowLanes;
constexpr int kWarpRows = kHeadWidth / kWarps, kPassRows = kWarp / kRowLanes;
constexpr int kPasses = kWarpRows / kPassRows;

using Cells = float4[kQuads];

inline int row_in(int pass) {
  return threadIdx.x / kWarp * kWarpRows + pass * kPassRows + threadIdx.x % kWarp / kRowLanes;
}
inline int quad_of(int i) { return i * kRowLanes + threadIdx.x % kRowLanes; }
inline int place_of(int pass, int i) { return row_in(pass) * kRowQuads + quad_of(i); }

// Both kinds start reading when they are made. A new sequence's memory is zeros.

// Straight to registers, which is the soonest done. A pass is asked for AHEAD passes early.
struct DirectMemory {
  float4* memory;
  bool is_new;
  Cells cells[kPasses];

  DirectMemory(float4* memory, bool is_new) : memory(memory), is_new(is_new) {
#pragma unroll
    for (int i = 0; i < AHEAD * kQuads; ++i) fetch(i / kQuads, i % kQuads);
  }

  static void prefetch(const float4*) {}
  void await() const {}
  float4 read(int pass, int i) {
    if (pass + AHEAD < kPasses) fetch(pass + AHEAD, i);
    return cells[pass][i];
  }
  void write(int pass, int i, float4 value) const { memory[place_of(pass, i)] = value; }
  void close() const {}

 private:
  void fetch(int pass, int i) {
    cells[pass][i] = is_new ? float4{} : __ldcg(memory + place_of(pass, i));
  }
};

// Through shared memory, with one copy in and one out for each warp, which moves the most.
struct StagedMemory {
  static constexpr int kWarpQuads = kWarpRows * kRowQuads, kWarpBytes = 16 * kWarpQuads;

  float4 *memory, *copy;
  Barrier* landed;
  bool is_new;

  StagedMemory(float4* memory, bool is_new) : memory(memory), is_new(is_new) {
    extern __shared__ __align__(128) float4 room[];
    __shared__ Barrier barriers[kWarps];
    copy = room, landed = barriers + threadIdx.x / kWarp;
    if (!elect()) return;
    landed->init(1);
    fence_async_proxy();
    if (!is_new) copy_bulk(copy + first(), memory + first(), kWarpBytes, *landed, false);
    landed->arrive();
  }

  // Into L2, which is right even while the kernel ahead still writes it.
  static void prefetch(const float4* memory) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :: "l"(memory), "n"(kWarps * kWarpBytes));
  }

  void await() const { landed->wait(0); }
  float4 read(int pass, int i) const { return is_new ? float4{} : copy[place_of(pass, i)]; }
  void write(int pass, int i, float4 value) const { copy[place_of(pass, i)] = value; }

  void close() const {
    store_bulk(memory + first(), copy + first(), kWarpBytes);
    await_bulk_stores();
  }

 private:
  static int first() { return threadIdx.x / kWarp * kWarpQuads; }
};
