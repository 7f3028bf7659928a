// The warps that multiply. Weights are the A operand, and octets of tokens the B operand. The FP8
// tensor cores of Ada and Hopper keep about 14 bits of a sum, so each step starts a new one. That
// is then scaled, and added to the total in float32.
#pragma once
#include "block.cuh"
#include "products.cuh"

constexpr int kOctets = kTokens / 8;

// A lane's sums: for each of its strip's two products, as mma.cuh lays them out.
struct Sums {
  float values[2][kOctets][4] = {};

  // Its i-th token, counted within the tile, and that token's quad of outputs.
  static int token(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  float4 quad(int i) const {
    const float *even = values[0][i / 2] + i % 2, *odd = values[1][i / 2] + i % 2;
    return {even[0], odd[0], even[2], odd[2]};
  }
};

class Consumer {
  using Part = float[kOctets][4];  // one product's sums of one step

  // A step of few tokens is bound by latency, so its two products run together. With more, it is
  // faster for two groups of warps to take turns: one adds up a product while the other's runs.
  static constexpr bool kOverlaps = kWgmma && kTokens <= 32;

  struct Scales {
    uint2 of_rows;  // four in float16, if by block
    float2 of_tokens[kOctets];
  };

  Shared& shared;
  const int lane = threadIdx.x % kWarp, strip, team;
  Cursor<kStages / kTeams> at;

 public:
  Consumer(Shared& shared, int warp)
      : shared(shared), strip(warp % kStrips), team(kTeams > 1 ? warp / kStrips : 0) {}

  // Adds this team's steps of the next tile to the sums.
  void multiply(Sums& sums, const Work& work) {
    Part parts[1 + kOverlaps] = {};
    Part &first = parts[0], &second = parts[kOverlaps];
#pragma unroll 1
    for (int i = team; i < work.steps; i += kTeams, at.advance()) {
      const int stage = at.stage * kTeams + team, step = work.first_step + i;
      shared.full[stage].wait(at.parity);
      start(first, 0, stage, step);
      if (kOverlaps) start(second, 1, stage, step);
      const Scales scales = scales_of(stage, step);  // early, since wgmmas slow these loads
      await<kOverlaps>(first);
      add(sums, first, 0, scales);
      if (!kOverlaps) start(second, 1, stage, step);
      await<0>(second);
      release(stage);
      add(sums, second, 1, scales);
    }
  }

 private:
  void start(Part& part, int nth, int stage, int step) const {
    if constexpr (kWgmma) by_wgmma(part, nth, stage, step); else by_mma(part, nth, stage, step);
  }

  template <int PENDING>
  static void await(Part& part) {
    if constexpr (kWgmma) await_wgmmas<PENDING>(), pin(part);
  }

  void by_wgmma(Part& part, int nth, int stage, int step) const {
    // Descriptors count in pieces. This way, only the additions are left for the loop.
    const i64 weights = describe_every_other(&shared.ring.weights[0][strip & -kPanelStrips]) +
                        stage * kStrips * u32(sizeof(Strip) / 16) + nth * kStripQuads * kLinePieces;
#if LONE_INPUTS
    const i64 x = describe_lone_row(shared.lone_x) + step * kLinePieces;
#else
    const i64 x = describe_swizzled(shared.ring.x) + stage * kTokens * kLinePieces;
#endif
    pin(part);
    open_wgmmas();
#pragma unroll
    for (int piece = 0; piece < kLinePieces; piece += 2)
      wgmma_e4m3<kTokens>(part, weights + piece, x + piece, piece > 0);
    commit_wgmmas();
  }

  void by_mma(Part& part, int nth, int stage, int step) const {
    const int row = lane % 8, matrix = lane / 8;
    const Line& weights = shared.ring.weights[stage][strip].lines[nth + matrix % 2 * 2][row];
    u32 a[kLinePieces / 2][4];
#pragma unroll
    for (int i = 0; i < kLinePieces / 2; ++i)
      load_matrices(a[i], &weights[(2 * i + matrix / 2) ^ row]);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      for (float& sum : part[octet]) sum = 0;
#pragma unroll
      for (int i = 0; i < kLinePieces / 2; i += 2) {
        u32 b[4];
#if LONE_INPUTS
        load_matrices(b, &shared.lone_x[step][2 * i + matrix]);
#else
        load_matrices(b, &shared.ring.x[stage][8 * octet + row][(2 * i + matrix) ^ row]);
#endif
        mma_e4m3(&part[octet], a[i], b[0], b[1]);
        mma_e4m3(&part[octet], a[i + 1], b[2], b[3]);
      }
    }
  }

  Scales scales_of(int stage, int step) const {
    Scales scales;
    if constexpr (kByBlock)
      scales.of_rows = shared.ring.block_scales[at.parity][stage][strip * kStripQuads + lane / 4];
#if LONE_INPUTS
    scales.of_tokens[0] = {shared.lone_scales[step], 0};
#else
    const float2* pairs = reinterpret_cast<const float2*>(shared.ring.x_scales[at.parity][stage]);
#pragma unroll
    for (int i = 0; i < kOctets; ++i) scales.of_tokens[i] = pairs[4 * i + lane % 4];
#endif
    return scales;
  }

  static void add(Sums& sums, const Part& part, int nth, const Scales& scales) {
    float2 low = {1, 1}, high = {1, 1};
    if (kByBlock) low = Float16::unpack(scales.of_rows.x), high = Float16::unpack(scales.of_rows.y);
    const float of_rows[] = {nth ? low.y : low.x, nth ? high.y : high.x};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float of_tokens[] = {scales.of_tokens[octet].x, scales.of_tokens[octet].y};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums.values[nth][octet][i] += part[octet][i] * of_rows[i / 2] * of_tokens[i % 2];
    }
  }

  // Every lane arrives for its own reads, since racecheck reports those that another lane vouches
  // for. In a pair, both producers write to both rings, so one lane also tells the partner.
  // With wgmma, only the scales are loaded, and `Ring` keeps those safe without a fence.
  void release(int stage) const {
    if constexpr (kWgmma) shared.empty[stage].arrive(); else release_stage(shared.empty[stage]);
    if constexpr (kPaired) {
      __syncwarp();
      asm volatile("{ .reg .pred p; .reg .b32 a; setp.eq.u32 p, %1, 0;"
                   "  @p mapa.shared::cluster.u32 a, %0, %2;"
                   "  @p mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                   :: "r"(shared_address(&shared.empty[stage])), "r"(lane), "r"(~blockIdx.x % 2)
                   : "memory");
    }
  }
};
