// The four warps that fill the ring.
//
// Weights depend on no earlier kernel, so a whole ring of them is asked for before the wait: memory
// stays busy while the kernel ahead drains. A stage is always copied whole. Past a row's end that
// gives the next tile's weights, which meet zeros in x.
#pragma once
#include "weight_only/block.cuh"
#include "weight_only/norm.cuh"

struct Producer {
  Shared& shared;
  const Work& work;
  int thread, warp;  // among the producers
  const Chunk* weights;
  int tiles, inputs;
  const uint4* x;  // from the block's first token on
  int x_stride;    // in pieces
  Norm norm;

  void run() {
    const int ahead = __CUDA_ARCH__ >= 900 ? min(work.stages, kStages) : 0;
    for (int i = 0; i < ahead; ++i) load_weights(i, chunk_of(i));
    if (kNormedTokens && norm.gains) {
      for (int i = 8 * thread; i < inputs / 4; i += 8 * kProducers) prefetch(norm.gains + i);
    }
    await_previous_kernel();
    // No earlier, so that one kernel at most waits beside this one, with a block on each SM.
    admit_next_kernel();

    if constexpr (kNormedTokens) {
      if (norm.gains) return run_normed(ahead);
    }
    fill(ahead, [&](int stage, int chunk) {
      for_each_piece(stage, chunk, [&](uint4& to, int token, int piece, bool exists) {
        copy_async(&to, x + i64(token) * x_stride + piece, exists);
      });
      shared.full[stage].arrive_after_copies();
    });
  }

 private:
  int chunk_of(int i) const { return work.first_chunk + i * kStageChunks; }

  template <class LoadX>
  void fill(int ahead, LoadX load_x) {
    Cursor at;
#pragma unroll 1
    for (int i = 0; i < work.stages; ++i, at.advance()) {
      if (i >= kStages) shared.empty[at.stage].wait(at.parity ^ 1);
      if (i >= ahead) load_weights(at.stage, chunk_of(i));
      load_x(at.stage, chunk_of(i));
    }
    await_copies();
  }

  template <int ROWS = kNormedTokens>
  void run_normed(int ahead) {
    const uint4* rows[ROWS];
    float scales[ROWS];
#pragma unroll
    for (int token = 0; token < ROWS; ++token)
      rows[token] = x + i64(min(token, work.tokens - 1)) * x_stride;
    norm.measure<ROWS, kProducers>(scales, rows, inputs, thread, shared.squares);
    const int mine = thread / kChunkPieces % ROWS;  // the one token that this thread stages
    float scale = scales[0];
#pragma unroll
    for (int token = 1; token < ROWS; ++token) scale = token == mine ? scales[token] : scale;

    fill(ahead, [&](int stage, int chunk) {
      for_each_piece(stage, chunk, [&](uint4& to, int token, int piece, bool exists) {
        to = exists ? norm.apply(x + i64(token) * x_stride, piece, scale) : uint4{};
      });
      if (__CUDA_ARCH__ < 900) shared.full[stage].expect_copies();
      shared.full[stage].arrive();
    });
  }

  // visit(place in the stage, token, piece of its row, whether x has that) for this thread's.
  template <class Visit>
  void for_each_piece(int stage, int first_chunk, Visit visit) {
    constexpr u32 kLines = kStageChunks * kTokens, kLinesAtOnce = kProducers / kChunkPieces;
    const u32 own_piece = u32(thread) % kChunkPieces, own_line = u32(thread) / kChunkPieces % kLinesAtOnce;
#pragma unroll
    for (u32 first = 0; first < kLines; first += kLinesAtOnce) {
      const int chunk = first / kTokens + own_line / kTokens;
      const int token = first % kTokens + own_line % kTokens;
      const int piece = (first_chunk + chunk) * kChunkPieces + own_piece;
      if (first + kLinesAtOnce <= kLines || chunk < kStageChunks) {
        const bool exists = token < work.tokens && piece < inputs / kPieceInputs;
        visit(shared.piece(stage, chunk, token, own_piece), token, piece, exists);
      }
    }
  }

  void load_weights(int stage, int first_chunk) {
    constexpr int kWarps = kProducers / kWarp, kBytes = kStageChunks * sizeof(Chunk);
    const int chunks = divide_up(inputs, kChunkInputs), lane = thread % kWarp;
#pragma unroll
    for (int first = 0; first < kTiles; first += kWarps) {
      const int tile = first + warp;
      if (tile >= kTiles) break;
      const Chunk* from = weights + i64(min(work.first_tile + tile, tiles - 1)) * chunks + first_chunk;
      Chunk* to = shared.weights[stage][tile];
#if __CUDA_ARCH__ >= 900
      if (lane == 0) copy_bulk_once(to, from, kBytes, shared.full[stage]);
#else
#pragma unroll
      for (int i = 0; i < divide_up(kBytes / 16, kWarp); ++i) {
        const int piece = i * kWarp + lane;
        if (piece < kBytes / 16)
          copy_async(reinterpret_cast<uint4*>(to) + piece, reinterpret_cast<const uint4*>(from) + piece);
      }
#endif
    }
  }
};
