// How a block reads and writes a head's recurrent state. A warp owns neighbouring rows and takes a
// few in each pass. A lane holds some quads (float4s) of one of those rows.
#pragma once
#include "bulk_store.cuh"
#include "layer.cuh"

constexpr int kWarps = WARPS, kRowLanes = ROW_LANES;
constexpr int kRowQuads = kHeadWidth / 4, kQuads = kRowQuads / kRowLanes;
constexpr int kWarpRows = kHeadWidth / kWarps, kPassRows = kWarp / kRowLanes;
constexpr int kPasses = kWarpRows / kPassRows;
constexpr bool kIsLatencyBound = RESIDENT == 1;  // an SM has no other block to run meanwhile

using Cells = float4[kQuads];

inline int row_in(int pass) {
  return threadIdx.x / kWarp * kWarpRows + pass * kPassRows + threadIdx.x % kWarp / kRowLanes;
}
inline int quad_of(int i) { return i * kRowLanes + threadIdx.x % kRowLanes; }
inline int place_of(int pass, int i) { return row_in(pass) * kRowQuads + quad_of(i); }

// Applies a token's update to a quad.
inline void update(float4& cells, float decay, float value, const float4& key) {
  const auto one = [&](float cell, float key) { return fmaf(value, key, decay * cell); };
  cells = {one(cells.x, key.x), one(cells.y, key.y), one(cells.z, key.z), one(cells.w, key.w)};
}

// Prefetches go into L2, which is safe even while the previous kernel still writes these bytes.
inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" :: "l"(line)); }

inline void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes));
}

inline void prefetch_state(const float4* state) {
  prefetch_bulk(state, kHeadWidth * kRowQuads * 16);
}

// Both structs below start reading in their constructor. A new sequence's state is zeros. A warp
// calls `flush` after its last write, and `close` before it exits.

// Loads straight into registers, which has the lowest latency. A pass is loaded AHEAD passes early.
struct RegisterState {
  static constexpr bool kWantsPrefetch = kIsLatencyBound || AHEAD == 0;

  float4* state;
  bool is_new;
  Cells cells[kPasses];

  RegisterState(float4* state, bool is_new) : state(state), is_new(is_new) {
#pragma unroll
    for (int i = 0; i < AHEAD * kQuads; ++i) fetch(i / kQuads, i % kQuads);
  }

  void await() const {}
  float4 read(int pass, int i) {
    if (pass + AHEAD < kPasses) fetch(pass + AHEAD, i);
    return cells[pass][i];
  }
  void write(int pass, int i, float4 value) const { state[place_of(pass, i)] = value; }
  void flush() const {}
  void close() const {}

 private:
  void fetch(int pass, int i) {
    cells[pass][i] = is_new ? float4{} : __ldcg(state + place_of(pass, i));
  }
};

// Goes through shared memory, with one bulk copy in and one out per warp, which has the highest
// bandwidth.
struct StagedState {
  static constexpr bool kWantsPrefetch = true;
  static constexpr int kWarpQuads = kWarpRows * kRowQuads, kWarpBytes = 16 * kWarpQuads;

  float4 *state, *copy;
  Barrier* loaded;
  bool is_new;

  StagedState(float4* state, bool is_new) : state(state), is_new(is_new) {
    extern __shared__ __align__(128) float4 buffer[];
    __shared__ Barrier barriers[kWarps];
    copy = buffer, loaded = barriers + threadIdx.x / kWarp;
    if (!elect()) return;
    loaded->init(1);
    fence_async_proxy();
    if (!is_new) copy_bulk(copy + first(), state + first(), kWarpBytes, *loaded, false);
    loaded->arrive();
  }

  void await() const { loaded->wait(0); }
  float4 read(int pass, int i) const { return is_new ? float4{} : copy[place_of(pass, i)]; }
  void write(int pass, int i, float4 value) const { copy[place_of(pass, i)] = value; }

  void flush() const { store_bulk(state + first(), copy + first(), kWarpBytes); }
  void close() const { await_bulk_stores(); }

 private:
  static int first() { return threadIdx.x / kWarp * kWarpQuads; }
};

using State = STATE;
