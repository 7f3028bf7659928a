// The producer warpgroup of `scan`. It loads the chunks, and applies each one's gated norm while
// the consumers scan the next.
#pragma once
#include "stages.cuh"
#include "streaming.cuh"

struct Output {
  uint4* out;
  const uint4* z;
  i64 z_stride;  // in pieces
  const float4* gains;
  float eps;
};

// With a SPLIT of 1 the block has a whole head. With 2 it has the `half` that is given.
template <int SPLIT>
struct Producer {
  Shared& shared;
  const Prepared& prepared;
  const ConvInputs& conv_inputs;
  const Output& output;
  int head, half;
  u32 thread;
  const Sequence& sequence = conv_inputs.sequence;

  void run() const {
    const int chunks = divide_up(sequence.count, kChunk);
    start(chunks);
    Eight gains;
    load_eight(gains, output.gains + 2 * piece());
    Cursor<kStages> at;
#pragma unroll 1
    for (int i = 0; i < chunks; ++i, at.advance()) {
      const float2 decays = decays_of(min(i + kStages, chunks - 1));
      fetch_z(i + 1);
      await_groups<1>();
      shared.scanned[at.stage].wait(at.parity);
      if (i + kStages < chunks) fetch_prepared(at.stage, i + kStages);
#pragma unroll
      for (int first = 0; first < kTokensPerThread; first += 4)
        finish(shared.stages[at.stage], i, first, gains);
      if (i + kStages < chunks) {
        fetch_v(at.stage, i + kStages);
        publish(at.stage, decays);
      }
    }
    // The consumers read the conv state before their first chunk.
    conv_inputs.save(v_column(), token(0));
    await_copies();
  }

 private:
  // A thread fetches and finishes one piece of every so many tokens.
  static constexpr int kPieces = kHeadPieces / SPLIT, kTokensPerPass = kWarpgroup / kPieces;
  static constexpr int kTokensPerThread = kChunk / kTokensPerPass;

  int piece() const { return half * kPieces + thread % kPieces; }
  int token(int nth) const { return nth * kTokensPerPass + thread / kPieces; }
  int column() const { return head * kHeadPieces + piece(); }
  int v_column() const { return 2 * kKeyHeads * kHeadPieces + column(); }
  uint4* own_values(Stage& stage) const {
    return stage.values[piece() / 8].piece(token(0), piece() % 8);
  }

  // Fills the pipeline, issuing every load before it waits for any. With fewer chunks than stages,
  // the spare stages are published too, but never waited for.
  void start(int chunks) const {
    for (int i = 0; i < min(chunks, kStages); ++i) {
      fetch_prepared(i, i);
      fetch_v(i, i);
    }
    float2 decays[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) decays[i] = decays_of(min(i, chunks - 1));
    fetch_z(0);
#pragma unroll
    for (int i = 0; i < kStages; ++i) publish(i, decays[i]);
  }

  // Tokens past the end get the last token's decays.
  float2 decays_of(int chunk) const {
    const int token = min(int(thread), sequence.tokens_of(chunk) - 1);
    return prepared.decay(head, sequence.row_of(chunk) + token);
  }

  // Each warp loads one plane of the key head, and the first two also load W and P.
  void fetch_prepared(int stage, int chunk) const {
    const int row = sequence.row_of(chunk), tokens = sequence.tokens_of(chunk);
    // The shuffle shows the compiler that this is warp-uniform.
    const int plane = __shfl_sync(kAllLanes, thread / kWarp, 0);
    Stage& to = shared.stages[stage];
    Barrier& full = shared.full[stage];
    fetch_tile(to.key[plane], prepared.key(head / kGroup, plane, row), tokens, full, false);
    if (plane < kSolvedPlanes)
      fetch_tile(to.solved[plane], prepared.solved(head, plane, row), tokens, full, true);
  }

  void publish(int stage, float2 decays) const {
    if (thread < kChunk)
      shared.since_start[stage][thread] = decays.x, shared.until_end[stage][thread] = decays.y;
    shared.full[stage].arrive();
  }

  // Lines past the end become zeros.
  void fetch_tile(Tile& tile, const uint4* lines, int tokens, Barrier& full, bool once) const {
    if (elect()) copy_bulk(&tile, lines, tokens * sizeof(Tile) / kChunk, full, once);
    if (tokens == kChunk) return;
#pragma unroll 1
    for (int i = 8 * tokens + thread % kWarp; i < 8 * kChunk; i += kWarp)
      tile.pieces[i / 8][i % 8] = {};
    fence_async_proxy();
  }

  void fetch_v(int stage, int chunk) const {
    const uint4* v = conv_inputs.current(chunk * kChunk + token(0)) + v_column();
    fetch_own(own_values(shared.stages[stage]), 8 * kTokensPerPass, v, conv_inputs.stride, chunk);
    shared.full[stage].arrive_after_copies();
  }

  void fetch_z(int chunk) const {
    const i64 row = sequence.row_of(chunk) + token(0);
    const uint4* z = output.z + row * output.z_stride + column();
    fetch_own(&shared.z[chunk % 2][0][thread], kWarpgroup, z, output.z_stride, chunk);
    commit_copies();
  }

  // `from` has a row for every token, and `to` one for each of the thread's.
  void fetch_own(uint4* to, int to_stride, const uint4* from, i64 stride, int chunk) const {
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i, from += kTokensPerPass * stride)
      copy_once(to + i * to_stride, from, token(i) < sequence.tokens_of(chunk));
  }

  // Applies the gated norm to four of the thread's tokens, and stores them.
  void finish(Stage& stage, int chunk, int first, const Eight& gains) const {
    constexpr int kOutPieces = kValueHeads * kHeadPieces;
    const uint4* own = own_values(stage);
    const i64 row = sequence.row_of(chunk) + token(0);
    uint4* out = output.out + row * kOutPieces + column();
    Eight y[4];
    float squares[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack(y[i], own[(first + i) * kTokensPerPass * 8]);
    add_up_squares<kPieces>(squares, y);
    if constexpr (SPLIT > 1) send(squares, chunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Eight z;
      unpack(z, shared.z[chunk % 2][first + i][thread]);
#pragma unroll
      for (int j = 0; j < 8; ++j) y[i][j] *= gains[j] * silu(z[j]);
    }
    if constexpr (SPLIT > 1) add_peer_squares(squares, chunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = inverse_root(squares[i] * (1.f / kHeadWidth) + output.eps);
      for (float& value : y[i]) value *= scale;
      const bool exists = token(first + i) < sequence.tokens_of(chunk);
      store_if(exists, out + (first + i) * kTokensPerPass * kOutPieces, pack(y[i]));
    }
  }

  // Sends the sums of squares to the cluster's other block. Two buffers suffice, since neither
  // block can get two chunks ahead, and neither exits before the other's last sums have arrived.
  void send(const float (&squares)[4], int chunk) const {
    if (thread % kPieces) return;
    asm volatile(
        "{ .reg .b32 place, barrier;"
        "  mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 16;"
        "  mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        "    [place], {%3, %4, %5, %6}, [barrier]; }"
        :: "r"(shared_address(&shared.peer_squares[chunk % 2][token(0)])),
           "r"(shared_address(&shared.exchanged[chunk % 2])), "r"(1 - half),
           "f"(squares[0]), "f"(squares[1]), "f"(squares[2]), "f"(squares[3]) : "memory");
  }

  void add_peer_squares(float (&squares)[4], int chunk) const {
    shared.exchanged[chunk % 2].wait(chunk / 2 % 2);
    const float4 peer = shared.peer_squares[chunk % 2][token(0)];
    squares[0] += peer.x, squares[1] += peer.y, squares[2] += peer.z, squares[3] += peer.w;
  }
};
