// The consumer warps, each of which multiplies one strip by all the tokens of a group. Weights are
// the A operand, decoded in registers, and tokens the B operand, so the product is only as wide as
// the group needs.
#pragma once
#include "block.cuh"
#include "mma.cuh"

// Predicated stores. A branch would keep one quad's arithmetic from overlapping the next one's.
inline void store_if(bool wanted, void* to, u32 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }"
               :: "r"(u32(wanted)), "l"(to), "r"(pair));
}
inline void store_if(bool wanted, void* to, uint2 pairs) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }"
               :: "r"(u32(wanted)), "l"(to), "r"(pairs.x), "r"(pairs.y));
}

class Consumer {
  using Sums = float[kStripTiles][kTokens / 8][4];

  Shared& shared;
  const Operands& operands;
  const int lane = threadIdx.x % kWarp, panel, strip;  // `panel` and `strip` count within the block
  Cursor<kStages> at;

 public:
  Consumer(Shared& shared, const Operands& operands, int warp)
      : shared(shared), operands(operands), panel(warp / kPanelStrips),
        strip(warp % kPanelStrips) {}

  void run() {
    await_previous_kernel();
    for (WorkItems items(operands); items.has_next();) process(items.take());
  }

 private:
  void process(const WorkItem& item) {
    const Gemm gemm = operands.of(item);
    const int own_panel = min(item.first_panel + panel, gemm.bank.panels - 1);
    const int quad = own_panel * kPanelQuads + strip * kStripQuads + lane / 4;
    const int count = own_panel == item.first_panel + panel ? item.count : 0;
    const float4 scales = gemm.bank.scales(item.expert, quad);
    int routes[divide_up(kTokens, kWarp)];
#pragma unroll
    for (int token = 0; token < kTokens; token += kWarp)
      routes[token / kWarp] = token + lane < count ? operands.route(item, token + lane) : -1;

    Sums sums = {};
    multiply<kGranule>(sums, item.count, gemm.stages());
    // The widest sums leave no registers to load these any sooner.
    const float4 biases = gemm.bank.biases(item.expert, quad);

    auto for_each_quad = [&](auto finish) {
      auto* out = reinterpret_cast<decltype(finish(float2{}, float2{}))*>(gemm.out) + quad;
      const int stride = gemm.bank.panels * kPanelQuads * sizeof(*out);
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const int octet = i / 2, e = i % 2;
        if (4 * i % kGranule == 0 && 4 * i >= count) break;
        const int route = __shfl_sync(kAllLanes, routes[octet / 4], 8 * octet + lane % 4 * 2 + e);
        const float *low = sums[0][octet] + e, *high = sums[1][octet] + e;
        const auto values =
            finish({low[0] * scales.x + biases.x, low[2] * scales.y + biases.y},
                   {high[0] * scales.z + biases.z, high[2] * scales.w + biases.w});
        store_if(route >= 0, reinterpret_cast<u8*>(out) + i64(route) * stride, values);
      }
    };
    if (operands.is_down) {
      for_each_quad([](float2 first, float2 second) {
        return uint2{Value::pack(first.x, first.y), Value::pack(second.x, second.y)};
      });
    } else {
      for_each_quad([](float2 first, float2 second) { return activate(first, second); });
    }
  }

  template <int WIDTH>
  void multiply(Sums& sums, int count, int stages) {
    if constexpr (WIDTH < kTokens)
      if (count > WIDTH) return multiply<WIDTH + kGranule>(sums, count, stages);
    if constexpr (kWgmma) multiply_by_wgmma<WIDTH>(sums, stages);
    else multiply_by_mma<WIDTH>(sums, stages);
  }

  Slab::Share share(int chunk, int tile) const {
    const Slab& slab = shared.weights[at.stage][panel][chunk / kSlabChunks][2 * strip + tile];
    return slab.share(chunk % kSlabChunks, lane);
  }

  template <int WIDTH>
  void multiply_by_mma(Sums& sums, int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, at.advance()) {
      shared.full[at.stage].wait(at.parity);
#pragma unroll
      for (int chunk = 0; chunk < kStageChunks; ++chunk) {
        const Slab::Share shares[] = {share(chunk, 0), share(chunk, 1)};
#pragma unroll
        for (int step = 0; step < kChunkSteps; step += 2) {
          u32 a[4][4];  // both tiles, for two steps
#pragma unroll
          for (int j = 0; j < 4; ++j) shares[j % 2].decode(step + j / 2, a[j]);
#pragma unroll
          for (int octet = 0; octet < WIDTH / 8; ++octet) {
            u32 b[4];
            const int token = 8 * octet + lane % 8;
            load_matrices(b, &shared.piece(at.stage, chunk, token, 2 * step + lane / 8));
#pragma unroll
            for (int j = 0; j < 4; ++j) mma<Value>(&sums[j % 2][octet], a[j], b[j & 2], b[j | 1]);
          }
        }
      }
      release_stage(shared.empty[at.stage]);
    }
  }

  // Two panels' warps take turns: one's products run while the other's weights are decoded.
  // Overlapping them within a warp would take more registers than the widest sums leave.
  template <int WIDTH>
  void multiply_by_wgmma(Sums& sums, int stages) {
    pin(sums);
#pragma unroll 1
    for (int i = 0; i < stages; ++i, at.advance()) {
      shared.full[at.stage].wait(at.parity);
      fence_async_proxy();
#pragma unroll
      for (int chunk = 0; chunk < kStageChunks; ++chunk) {
        const Slab::Share shares[] = {share(chunk, 0), share(chunk, 1)};
        const i64 x = describe_swizzled(shared.x[at.stage][chunk]);
        u32 a[2 * kChunkSteps][4];
#pragma unroll
        for (int j = 0; j < 2 * kChunkSteps; ++j) shares[j % 2].decode(j / 2, a[j]);
        pin(a);
        open_wgmmas();
#pragma unroll
        for (int j = 0; j < 2 * kChunkSteps; ++j)
          wgmma<Value, WIDTH>(sums[j % 2], a[j], x + j / 2 * 2);
        commit_wgmmas();
        await_wgmmas<0>();
      }
      shared.empty[at.stage].arrive();
    }
    pin(sums);
  }
};
