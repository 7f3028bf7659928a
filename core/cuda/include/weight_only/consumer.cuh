// The warps that multiply. Weights are the A operand, decoded in registers, and tokens the B
// operand, which comes in eights: a few tokens waste half as much as they would as A.
#pragma once
#include "mma.cuh"
#include "weight_only/block.cuh"
#include "weight_only/norm.cuh"
#include "weight_only/reducer.cuh"

class Consumer {
  static constexpr int kOctets = divide_up(kTokens, 8);  // of tokens
  using Share = Slab::Share;

  Shared& shared;
  const Operands& given;
  const Work& work;
  const int lane, depth, first_tile, first_chunk;  // the last two within a stage
  float sums[kWarpTiles][kOctets][4] = {};

 public:
  Consumer(Shared& shared, const Operands& given, const Work& work, int warp)
      : shared(shared), given(given), work(work), lane(threadIdx.x % kWarp),
        depth(warp / kRowWarps), first_tile(warp % kRowWarps * kWarpTiles),
        first_chunk(depth * kWarpChunks) {}

  void run(const Epilogue& epilogue) {
    float scales[kWarpTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      const int tile = given.clamp(work.first_tile + first_tile + i / 2);
      scales[i / 2][i % 2] = given.row_scales[tile * kTileRows + i % 2 * 8 + lane / 4];
    }
    if constexpr (kNormedInputs) norm_x(); else await_previous_kernel();
    const Reducer reducer(shared, work, epilogue);
    if constexpr (kWgmma) multiply_by_wgmma(); else multiply_by_mma();
    hand_over(scales);
    reducer.run();
  }

 private:
  template <int INPUTS = kNormedInputs>
  void norm_x() {
    constexpr int kPieces = INPUTS / kPieceInputs;
    constexpr int kPadded = kXStages * kStageChunks * kChunkPieces;
    auto store = [&](int token, u32 piece, uint4 values) {
      const u32 chunk = piece / kChunkPieces, stage = chunk / kStageChunks;
      shared.piece(stage, chunk % kStageChunks, token, piece % kChunkPieces) = values;
    };
    const Norm<INPUTS, kTokens, kConsumers> norm(given.gains);
    for (int i = kPieces * kTokens + threadIdx.x; i < kPadded * kTokens; i += kConsumers)
      store(i % kTokens, i / kTokens, {});
    await_previous_kernel();
    norm.run(given.x + i64(work.first_token) * given.x_stride, given.x_stride, work.tokens,
             given.eps, shared.squares, store);
    sync_some(1, kConsumers);
  }

  void load(Share (&shares)[kWarpChunks][kWarpTiles], Cursor<kStages> at) {
    shared.full[at.stage].wait(at.parity);
#pragma unroll
    for (int i = 0; i < kWarpChunks * kWarpTiles; ++i) {
      const int chunk = i / kWarpTiles, tile = i % kWarpTiles;
      const u32 nth = first_chunk + chunk;
      const Slab& slab = shared.ring.weights[at.stage][first_tile + tile][nth / kSlabChunks];
      shares[chunk][tile] = slab.share(nth % kSlabChunks, lane);
    }
  }

  void multiply_by_mma() {
    Cursor<kStages> at;
#pragma unroll 1
    for (int i = 0; i < work.stages; ++i, at.advance()) {
      Share shares[kWarpChunks][kWarpTiles];
      load(shares, at);
      const int x_stage = kNormedInputs ? work.chunk_of(i) / kStageChunks : at.stage;
#pragma unroll
      for (int chunk = 0; chunk < kWarpChunks; ++chunk) {
        // The B operands of two steps.
        auto load_x = [&](u32 (&b)[4], int octet, int step) {
          const int token = 8 * octet + lane % (kTokens < 8 ? kTokens : 8);
          load_matrices(b, &shared.piece(x_stage, first_chunk + chunk, token, 2 * step + lane / 8));
        };
        if constexpr (Share::kScaleSteps > kOctets) scale_sums(shares[chunk], load_x);
        else scale_weights(shares[chunk], load_x);
      }
      release_stage(shared.empty[at.stage]);
    }
  }

  template <class LoadX>
  void scale_weights(const Share (&shares)[kWarpTiles], LoadX load_x) {
#pragma unroll
    for (int step = 0; step < kChunkSteps; step += 2) {
      u32 a[kWarpTiles][2][4];
#pragma unroll
      for (int j = 0; j < 2 * kWarpTiles; ++j)
        shares[j / 2].decode(step + j % 2, a[j / 2][j % 2]);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        u32 b[4];
        load_x(b, octet, step);
#pragma unroll
        for (int j = 0; j < 2 * kWarpTiles; ++j)
          mma<Value>(&sums[j / 2][octet], a[j / 2][j % 2], b[j % 2 * 2], b[j % 2 * 2 + 1]);
      }
    }
  }

  // With few tokens, the steps that have one scale make fewer sums than they have weights.
  // `Scaled` is Share, as a parameter so that formats that never get here need not support it.
  template <class Scaled, class LoadX>
  void scale_sums(const Scaled (&shares)[kWarpTiles], LoadX load_x) {
    constexpr int kSteps = Share::kScaleSteps;
#pragma unroll
    for (int first = 0; first < kChunkSteps; first += kSteps) {
      u32 b[kOctets][kSteps / 2][4];
#pragma unroll
      for (int j = 0; j < kOctets * kSteps / 2; ++j)
        load_x(b[j % kOctets][j / kOctets], j % kOctets, first + j / kOctets * 2);
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        float parts[kOctets][4] = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          u32 a[4];
          shares[tile].decode_unscaled(first + step, a);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            const u32* own = &b[octet][step / 2][step % 2 * 2];
            mma<Value>(&parts[octet], a, own[0], own[1]);
          }
        }
        const float2 scales = Value::unpack(shares[tile].scales_of(first));
#pragma unroll
        for (int j = 0; j < kOctets * 4; ++j)
          sums[tile][j / 4][j % 4] += parts[j / 4][j % 4] * (j % 4 < 2 ? scales.x : scales.y);
      }
    }
  }

  // One group of wgmmas runs while the operands of the next are decoded.
  void multiply_by_wgmma() {
    constexpr int kGroupSteps = 2;
    Cursor<kStages> at;
    int last_stage = 0;
    pin(sums);
#pragma unroll 1
    for (int i = 0; i < work.stages; ++i, last_stage = at.stage, at.advance()) {
      Share shares[kWarpChunks][kWarpTiles];
      load(shares, at);
      fence_async_proxy();
      const i64 x = describe_swizzled(shared.ring.x[at.stage][first_chunk]);
#pragma unroll
      for (int step = 0; step < kWarpChunks * kChunkSteps; step += kGroupSteps) {
        const int chunk = step / kChunkSteps, within = step % kChunkSteps;
#pragma unroll
        for (int tile = 0; tile < kWarpTiles; ++tile) {
          u32 a[kGroupSteps][4];
#pragma unroll
          for (int j = 0; j < kGroupSteps; ++j) {
            shares[chunk][tile].decode(within + j, a[j]);
            pin(a[j]);
          }
          open_wgmmas();
#pragma unroll
          for (int j = 0; j < kGroupSteps; ++j) {
            const int piece = chunk * kTokens * kChunkPieces + 2 * (within + j);
            wgmma<Value, kTokens>(sums[tile], a[j], x + piece);
          }
          commit_wgmmas();
          await_wgmmas<1>();  // so after a stage's first group, the last stage has been read
          if (step == 0 && tile == 0) shared.empty[last_stage].arrive(i > 0);
        }
      }
    }
    await_wgmmas<0>();
    pin(sums);
  }

  void hand_over(const float (&scales)[kWarpTiles][2]) {
    sync_some(1, kConsumers);  // the ring is free
#pragma unroll
    for (int i = 0; i < kWarpTiles * kOctets * 4; ++i) {
      const int tile = i / 4 / kOctets, octet = i / 4 % kOctets, half = i % 4 / 2;
      const int token = 8 * octet + lane % 4 * 2 + i % 2;
      const int row = (first_tile + tile) * kTileRows + half * 8 + lane / 4;
      if (token < kTokens)
        shared.sums[depth][token][row] = sums[tile][octet][i % 4] * scales[tile][half];
    }
  }
};
