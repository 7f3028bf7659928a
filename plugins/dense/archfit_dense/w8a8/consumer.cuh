// The warps that multiply. Weights are the A operand and tokens the B operand, which comes in
// eights. The FP8 tensor cores of Ada and Hopper keep about 14 bits of a sum, so each step starts a
// new one. That is then scaled, and added to the total in float32.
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
  // The two products overlap where there are registers for both. Else two groups of warps do.
  static constexpr int kAtOnce = kTokens <= 64 ? 2 : 1;
  using Part = float[kOctets][4];

  Shared& shared;
  const int lane = threadIdx.x % kWarp, strip, team;
  Cursor<kStages / kTeams> at;

 public:
  Consumer(Shared& shared, int warp)
      : shared(shared), strip(warp % kStrips), team(kTeams > 1 ? warp / kStrips : 0) {}

  // Adds this team's steps of the next tile to the sums.
  void multiply(Sums& sums, const Work& work) {
    Part parts[kAtOnce] = {};
#pragma unroll 1
    for (int i = team; i < work.steps; i += kTeams, at.advance()) {
      const int stage = at.stage * kTeams + team, step = work.first_step + i;
      shared.full[stage].wait(at.parity);
      float4 scales = {};
      if (kByBlock) scales = shared.ring.weight_scales[stage][strip * kStripQuads + lane / 4];
#pragma unroll
      for (int first = 0; first < 2; first += kAtOnce) {
        if constexpr (kWgmma) by_wgmma(parts, first, stage, step);
        else by_mma(parts, first, stage, step);
#pragma unroll
        for (int j = first; j < first + kAtOnce; ++j) {
          const float2 of_rows = j ? float2{scales.y, scales.w} : float2{scales.x, scales.z};
          add(sums.values[j], parts[j - first], of_rows, stage, step);
        }
      }
      release(stage);
    }
  }

 private:
  void by_wgmma(Part (&parts)[kAtOnce], int first, int stage, int step) {
    // Descriptors count in pieces. Only the additions are left for the loop.
    const i64 panel = describe_every_other(&shared.ring.weights[0][strip & -kPanelStrips]) +
                      stage * kStrips * u32(sizeof(Strip) / 16);
#if LONE_INPUTS
    const i64 x = describe_lone_row(shared.lone_x) + step * kLinePieces;
#else
    const i64 x = describe_swizzled(shared.ring.x) + stage * kTokens * kLinePieces;
#endif
    pin(parts);
    open_wgmmas();
#pragma unroll
    for (int piece = 0; piece < kLinePieces; piece += 2) {
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const i64 weights = panel + (first + j) * kStripQuads * kLinePieces;
        wgmma_e4m3<kTokens>(parts[j], weights + piece, x + piece, piece > 0);
      }
    }
    commit_wgmmas();
    await_wgmmas<0>();
    pin(parts);
  }

  void by_mma(Part (&parts)[kAtOnce], int first, int stage, int step) {
    const int row = lane % 8, matrix = lane / 8;
    const Strip& own = shared.ring.weights[stage][strip];
#pragma unroll
    for (int i = 0; i < kAtOnce * kOctets; ++i)
      for (float& sum : parts[i / kOctets][i % kOctets]) sum = 0;
#pragma unroll
    for (int piece = 0; piece < kLinePieces; piece += 4) {
      u32 a[kAtOnce][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const Line& line = own.lines[first + i / 2 + matrix % 2 * 2][row];
        load_matrices(a[i / 2][i % 2], &line[piece + i % 2 * 2 + matrix / 2 ^ row]);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        u32 b[4];
#if LONE_INPUTS
        load_matrices(b, &shared.lone_x[step][piece + matrix]);
#else
        load_matrices(b, &shared.ring.x[stage][8 * octet + row][piece + matrix ^ row]);
#endif
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i)
          mma_e4m3(&parts[i / 2][octet], a[i / 2][i % 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }

  void add(Part& total, const Part& part, float2 of_rows, int stage, int step) const {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#if LONE_INPUTS
      const float2 of_tokens = {shared.lone_scales[step], 0};
#else
      const float2 of_tokens =
          reinterpret_cast<const float2&>(shared.ring.x_scales[stage][Sums::token(2 * octet)]);
#endif
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float of_row = !kByBlock ? 1 : i / 2 ? of_rows.y : of_rows.x;
        total[octet][i] += part[octet][i] * of_row * (i % 2 ? of_tokens.y : of_tokens.x);
      }
    }
  }

  // In a pair, both producers write to both rings, so both must know.
  void release(int stage) {
    __syncwarp();
    if constexpr (kPaired) {
      asm volatile("{ .reg .pred p; .reg .b32 a; setp.lt.u32 p, %1, 2;"
                   "  @p mapa.shared::cluster.u32 a, %0, %1;"
                   "  @p mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                   :: "r"(shared_address(&shared.empty[stage])), "r"(lane) : "memory");
    } else {
      shared.empty[stage].arrive(lane == 0);
    }
  }
};
