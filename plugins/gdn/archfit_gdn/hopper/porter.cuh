// The team that fetches the chunks, and applies each one's gated norm during the next one's scan.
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

// Of a block that has all of a head, or with a SPLIT of 2 its `half`.
template <int SPLIT>
struct Porter {
  Shared& shared;
  const Prepared& prepared;
  const Sequence& sequence;
  const Output& output;
  int head, half;
  u32 thread;

  void run() const {
    const int chunks = divide_up(sequence.count, kChunk);
    for (int i = 0; i < min(chunks, kStages); ++i) fetch(i, i, decays_of(i));
    fetch_z(0);
    Eight gains;
    load_eight(gains, output.gains + 2 * piece());
    Cursor<kStages> at;
#pragma unroll 1
    for (int i = 0; i < chunks; ++i, at.advance()) {
      const float2 decays = decays_of(min(i + kStages, chunks - 1));
      fetch_z(i + 1);
      await_groups<1>();
      shared.scanned[at.stage].wait(at.parity);
#pragma unroll
      for (int first = 0; first < kOwn; first += 4)
        finish(shared.stages[at.stage], i, first, gains);
      sync_some(1, kTeam);
      if (i + kStages < chunks) fetch(at.stage, i + kStages, decays);
    }
    await_copies();
  }

 private:
  // A thread finishes one piece of every so many tokens.
  static constexpr int kPieces = kHeadPieces / SPLIT, kAtOnce = kTeam / kPieces;
  static constexpr int kOwn = kChunk / kAtOnce;

  int piece() const { return half * kPieces + thread % kPieces; }
  int token(int nth) const { return nth * kAtOnce + thread / kPieces; }

  // Tokens past the end repeat the last one's.
  float2 decays_of(int chunk) const {
    const int token = min(int(thread), sequence.tokens_of(chunk) - 1);
    return prepared.decay(head, sequence.row_of(chunk) + token);
  }

  // Each warp takes one plane of either head. Lines past the end become zeros.
  void fetch(int stage, int chunk, float2 decays) const {
    const int row = sequence.row_of(chunk), tokens = sequence.tokens_of(chunk);
    const int plane = thread / kWarp, bytes = tokens * sizeof(Tile) / kChunk;
    Tile &key = shared.stages[stage].key[plane], &value = shared.stages[stage].value[plane];
    Barrier& full = shared.full[stage];
    if (elect()) {
      copy_bulk(&key, prepared.line(head / kGroup, plane, row), bytes, full, false);
      if (SPLIT == 1 || plane != kV + 1 - half)
        copy_bulk(&value, prepared.line(kKeyHeads + head, plane, row), bytes, full);
    }
    if (tokens < kChunk) {
      for (int i = 8 * tokens + thread % kWarp; i < 8 * kChunk; i += kWarp)
        key.pieces[i / 8][i % 8] = value.pieces[i / 8][i % 8] = {};
      fence_async_proxy();
    }
    if (thread < kChunk)
      shared.since_start[stage][thread] = decays.x, shared.until_end[stage][thread] = decays.y;
    full.arrive();
  }

  void fetch_z(int chunk) const {
    const i64 row = sequence.row_of(chunk) + token(0);
    const uint4* z = output.z + row * output.z_stride + head * kHeadPieces + piece();
#pragma unroll
    for (int i = 0; i < kOwn; ++i, z += kAtOnce * output.z_stride)
      copy_once(&shared.z[chunk % 2][i][thread], z, token(i) < sequence.tokens_of(chunk));
    commit_copies();
  }

  // Four of the thread's tokens.
  void finish(Stage& stage, int chunk, int first, const Eight& gains) const {
    constexpr int kOutPieces = kValueHeads * kHeadPieces;
    const uint4* own = stage.value[kV + piece() / 8].piece(token(0), piece() % 8);
    const i64 row = sequence.row_of(chunk) + token(0);
    uint4* out = output.out + row * kOutPieces + head * kHeadPieces + piece();
    Eight y[4];
    float squares[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack(y[i], own[(first + i) * kAtOnce * 8]);
    add_up_squares<kPieces>(squares, y);
    if constexpr (SPLIT > 1) send(squares, chunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Eight z;
      unpack(z, shared.z[chunk % 2][first + i][thread]);
#pragma unroll
      for (int j = 0; j < 8; ++j) y[i][j] *= gains[j] * silu(z[j]);
    }
    if constexpr (SPLIT > 1) add_theirs(squares, chunk);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = inverse_root(squares[i] * (1.f / kHeadWidth) + output.eps);
      for (float& value : y[i]) value *= scale;
      const bool exists = token(first + i) < sequence.tokens_of(chunk);
      store_if(exists, out + (first + i) * kAtOnce * kOutPieces, pack(y[i]));
    }
  }

  // Neither block can be two chunks ahead, nor end before the other's last sums have come.
  void send(const float (&squares)[4], int chunk) const {
    if (thread % kPieces) return;
    asm volatile(
        "{ .reg .b32 place, barrier;"
        "  mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 16;"
        "  mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        "    [place], {%3, %4, %5, %6}, [barrier]; }"
        :: "r"(shared_address(&shared.their_squares[chunk % 2][token(0)])),
           "r"(shared_address(&shared.traded[chunk % 2])), "r"(1 - half),
           "f"(squares[0]), "f"(squares[1]), "f"(squares[2]), "f"(squares[3]) : "memory");
  }

  void add_theirs(float (&squares)[4], int chunk) const {
    shared.traded[chunk % 2].wait(chunk / 2 % 2);
    const float4 theirs = shared.their_squares[chunk % 2][token(0)];
    squares[0] += theirs.x, squares[1] += theirs.y, squares[2] += theirs.z, squares[3] += theirs.w;
  }
};
