// The warps that multiply. Weights are the A operand, decoded in registers, and tokens the B
// operand, so that one token costs an eighth of a product's width and not a sixteenth of its height.
#pragma once
#include "mma.cuh"
#include "weight_only/block.cuh"
#include "weight_only/epilogue.cuh"

class Consumer {
  static constexpr int kOctets = divide_up(kTokens, 8);  // of tokens
  using Fragment = decltype(Chunk{}.share(0));

  Shared& shared;
  const Work& work;
  const int lane, depth, first_tile, first_chunk;  // the last two within a stage
  float sums[kWarpTiles][kOctets][4] = {};

 public:
  Consumer(Shared& shared, const Work& work, int warp)
      : shared(shared), work(work), lane(threadIdx.x % kWarp), depth(warp / kRowWarps),
        first_tile(warp % kRowWarps * kWarpTiles), first_chunk(depth * kWarpChunks) {}

  void run(const float* row_scales, int tiles, const Epilogue& epilogue) {
    float scales[kWarpTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      const int tile = min(work.first_tile + first_tile + i / 2, tiles - 1);
      scales[i / 2][i % 2] = row_scales[tile * kTileRows + i % 2 * 8 + lane / 4];
    }
    await_previous_kernel();
    if constexpr (kWgmma) multiply_by_wgmma(); else multiply_by_mma();
    finish(scales, epilogue);
  }

 private:
  void load(Fragment (&fragments)[kWarpChunks][kWarpTiles], Cursor at) {
    shared.full[at.stage].wait(at.parity);
#pragma unroll
    for (int i = 0; i < kWarpChunks * kWarpTiles; ++i) {
      const int chunk = i / kWarpTiles, tile = i % kWarpTiles;
      fragments[chunk][tile] = shared.weights[at.stage][first_tile + tile][first_chunk + chunk].share(lane);
    }
  }

  void multiply_by_mma() {
    Cursor at;
#pragma unroll 1
    for (int i = 0; i < work.stages; ++i, at.advance()) {
      Fragment fragments[kWarpChunks][kWarpTiles];
      load(fragments, at);
#pragma unroll
      for (int step = 0; step < kWarpChunks * kChunkSteps; step += 2) {  // an ldmatrix feeds two
        const int chunk = step / kChunkSteps, within = step % kChunkSteps;
        u32 a[kWarpTiles][2][4];
#pragma unroll
        for (int j = 0; j < 2 * kWarpTiles; ++j)
          fragments[chunk][j / 2].decode(within + j % 2, a[j / 2][j % 2]);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          u32 b[4];
          const int token = 8 * octet + lane % (kTokens < 8 ? kTokens : 8);
          load_matrices(b, &shared.piece(at.stage, first_chunk + chunk, token, 2 * within + lane / 8));
#pragma unroll
          for (int j = 0; j < 2 * kWarpTiles; ++j)
            mma<Value>(&sums[j / 2][octet], a[j / 2][j % 2], b[j % 2 * 2], b[j % 2 * 2 + 1]);
        }
      }
      __syncwarp();
      shared.empty[at.stage].arrive(lane == 0);
    }
  }

  // One group of wgmmas runs while the operands of the next are decoded.
  void multiply_by_wgmma() {
    constexpr int kGroupSteps = GROUP_STEPS;
    Cursor at;
    int last_stage = 0;
    pin_sums();
#pragma unroll 1
    for (int i = 0; i < work.stages; ++i, last_stage = at.stage, at.advance()) {
      Fragment fragments[kWarpChunks][kWarpTiles];
      load(fragments, at);
      if (FENCE) fence_async_proxy();
      const i64 x = describe_swizzled(shared.x[at.stage][first_chunk]);
#pragma unroll
      for (int step = 0; step < kWarpChunks * kChunkSteps; step += kGroupSteps) {
        const int chunk = step / kChunkSteps, within = step % kChunkSteps;
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile) {
          u32 a[kGroupSteps][4];
#pragma unroll
          for (int j = 0; j < kGroupSteps; ++j) {
            fragments[chunk][tile].decode(within + j, a[j]);
            for (u32& pair : a[j]) pin(pair);
          }
          open_wgmmas();
#pragma unroll
          for (int j = 0; j < kGroupSteps; ++j)
            wgmma<Value, kTokens>(sums[tile], a[j], x + chunk * kTokens * kChunkPieces + 2 * (within + j));
          commit_wgmmas();
          await_wgmmas<1>();
          if (step == 0 && tile == 0) shared.empty[last_stage].arrive(lane == 0 & i > 0);
        }
      }
    }
    await_wgmmas<0>();
    pin_sums();
  }

  void pin_sums() {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kOctets * 4; ++i) pin(sums[i / 4 / kOctets][i / 4 % kOctets][i % 4]);
  }

  // The sums go through shared memory. That adds up the parts of the inputs in a fixed order, and
  // gives each thread four neighbours of one token.
  void finish(const float (&scales)[kWarpTiles][2], const Epilogue& epilogue) {
    constexpr u32 kQuads = kRows / 4;
    const int first_output = work.first_tile * kTileRows, items = work.tokens * kQuads;
    const int portion = divide_up(items, kSplit), end = min(items, portion * (work.rank + 1));
    auto fetch = [&](int item) {
      return item < end ? epilogue.fetch(work.first_token + item / kQuads, first_output + item % kQuads * 4) : uint2{};
    };
    int item = portion * work.rank + threadIdx.x;
    uint2 residual = fetch(item);

    sync_some(1, kConsumers);  // the ring is free
#pragma unroll
    for (int i = 0; i < kWarpTiles * kOctets * 4; ++i) {
      const int tile = i / 4 / kOctets, octet = i / 4 % kOctets, half = i % 4 / 2;
      const int token = 8 * octet + lane % 4 * 2 + i % 2;
      const int row = (first_tile + tile) * kTileRows + half * 8 + lane / 4;
      if (token < kTokens) shared.sums[depth][token][row] = sums[tile][octet][i % 4] * scales[tile][half];
    }
    if constexpr (kSplit > 1) sync_cluster(); else sync_some(1, kConsumers);

    for (; item < end; item += kConsumers) {
      const uint2 next_residual = fetch(item + kConsumers);
      const int token = item / kQuads, row = item % kQuads * 4;
      float4 total = {};
#pragma unroll
      for (int part = 0; part < kSplit * kDepthWarps; ++part) {
        const auto* place = reinterpret_cast<const float4*>(&shared.sums[part % kDepthWarps][token][row]);
        if constexpr (kSplit > 1) total += load_from_block(part / kDepthWarps, place); else total += *place;
      }
      epilogue.finish(work.first_token + token, first_output + row, total, residual);
      residual = next_residual;
    }
    if constexpr (kSplit > 1) sync_cluster_relaxed();  // others may still be reading ours
  }
};
