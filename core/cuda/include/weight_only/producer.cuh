// The four warps that fill the ring.
//
// Weights depend on no earlier kernel, so a whole ring of them is asked for before the wait: memory
// stays busy while the kernel ahead drains. A stage is always copied whole. Past a row's end that
// gives the next tile's weights, which meet zeros in x.
#pragma once
#include "weight_only/block.cuh"

struct Producer {
  Shared& shared;
  const Operands& given;
  const Work& work;
  int warp;  // among the producers

  void run() const {
    const int ahead = __CUDA_ARCH__ >= 900 ? min(work.stages, kStages) : 0;
    for (int i = 0; i < ahead; ++i) load_weights(i, i);
    await_previous_kernel();
    admit_next_kernel();  // no earlier, so that one kernel at most takes bandwidth from this one

    Cursor<kStages> at;
#pragma unroll 1
    for (int i = 0; i < work.stages; ++i, at.advance()) {
      if (i >= kStages) shared.empty[at.stage].wait(at.parity ^ 1);
      if (i >= ahead) load_weights(at.stage, i);
      if (!kNormedInputs) load_x(at.stage, i);
      shared.full[at.stage].arrive_after_copies();
    }
    await_copies();
  }

 private:
  // Eight threads take a line: a token's part of a chunk.
  void load_x(int stage, int i) const {
    constexpr u32 kLines = kStageChunks * kTokens, kAtOnce = kProducers / kChunkPieces;
    const u32 line = (threadIdx.x - kConsumers) / kChunkPieces % kAtOnce;
    const u32 piece = threadIdx.x % kChunkPieces;
#pragma unroll
    for (u32 first = 0; first < kLines; first += kAtOnce) {
      const int chunk = first / kTokens + line / kTokens, token = first % kTokens + line % kTokens;
      if (first + kAtOnce > kLines && chunk >= kStageChunks) break;
      const int column = (work.chunk_of(i) + chunk) * kChunkPieces + piece;
      copy_async(&shared.piece(stage, chunk, token, piece),
                 given.x + i64(work.first_token + token) * given.x_stride + column,
                 token < work.tokens && column < given.inputs / kPieceInputs);
    }
  }

  // The warps take the tiles in turn.
  void load_weights(int stage, int i) const {
    constexpr int kBytes = kStageSlabs * sizeof(Slab);
    const i64 slabs = divide_up(given.inputs, kSlabInputs);
#if __CUDA_ARCH__ >= 900
    if (!elect()) return;
#endif
#pragma unroll
    for (int first = 0; first < kTiles; first += kProducers / kWarp) {
      const int tile = first + warp;
      if (tile >= kTiles) break;
      const Slab* row = given.weights + given.clamp(work.first_tile + tile) * slabs;
      const uint4* from = reinterpret_cast<const uint4*>(row + work.slab_of(i));
      uint4* to = reinterpret_cast<uint4*>(shared.ring.weights[stage][tile]);
#if __CUDA_ARCH__ >= 900
      copy_bulk(to, from, kBytes, shared.full[stage]);
#else
#pragma unroll
      for (int round = 0; round < divide_up(kBytes / 16, kWarp); ++round) {
        if (const int piece = round * kWarp + threadIdx.x % kWarp; piece < kBytes / 16)
          copy_async(to + piece, from + piece);
      }
#endif
    }
  }
};
