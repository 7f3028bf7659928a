// The decode path, for so few tokens that their routes seldom share an expert: nothing is sorted,
// and weights go from memory straight to registers.
//
// A block takes one tile. For gate and up, that is a tile of one route's expert. For down, it is
// that tile of all of a token's experts, whose weighted sum the block forms. Each warp takes a part
// of the inputs of one route.
#include "bank.cuh"
#include "mma.cuh"

constexpr bool kDown = DOWN;
constexpr int kTopK = TOP_K, kRoutes = kDown ? kTopK : 1;  // the routes of a block
// parts of K per route, and warps per block
constexpr int kParts = PARTS, kWarps = WARPS;
constexpr int kAhead = AHEAD;  // chunks whose loads a warp has in flight

// Multiplies a lane's rows g and g + 8 of a tile by x, over the chunks from `first` to `end`. x has
// `pairs` pairs of values.
inline float2 multiply(const Slab* tile, int first, int end, const u32* x, int pairs) {
  const int lane = threadIdx.x % kWarp;
  float sums[4] = {};
#pragma unroll 1
  for (; first < end; first += kAhead) {
    Slab::Share shares[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const u32 chunk = min(first + i, end - 1);
      shares[i] = tile[chunk / kSlabChunks * kPanelTiles].share(chunk % kSlabChunks, lane);
    }
    if (kDown) await_previous_kernel();
    u32 inputs[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int pair = (first + i) * kWarp + lane;
      inputs[i] = first + i < end && pair < pairs ? x[pair] : 0;
    }
    __syncwarp();  // Otherwise the assembler delays the loads to save registers.
    // Each lane holds one pair, so column c of B has the chunk's c-th eight inputs. A step uses two
    // of the columns, and the others are zeroed.
#pragma unroll
    for (int i = 0; i < kAhead * kChunkSteps; ++i) {
      const int step = i % kChunkSteps, column = lane / 4 - 2 * step;
      const u32 own = inputs[i / kChunkSteps];
      u32 a[4];
      shares[i / kChunkSteps].decode(step, a);
      mma<Value>(&sums, a, column == 0 ? own : 0, column == 1 ? own : 0);
    }
  }
  return {sums[0] + sums[1], sums[2] + sums[3]};
}

inline float sum_of_four_lanes(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// The grid is (tiles, rows of out). Strides and widths are in values.
extern "C" __global__ void __launch_bounds__(kWarps * kWarp, RESIDENT) direct(
    const Slab* weights, const float4* row_scales, const float4* row_biases, int panels, int slabs,
    int experts, const int* ids, const float* shares, const u32* x, int x_stride, int x_width,
    u16* out, int out_width) {
  __shared__ float2 parts[kWarps][kStripQuads];
  const Bank bank = {weights, row_scales, row_biases, panels, slabs};
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4;
  const int tile = blockIdx.x, quad = tile / kStripTiles * kStripQuads + g, j = tile % kStripTiles;

  // Down launches only after gate and up has waited for all earlier kernels. So of down's inputs,
  // only x may be unfinished.
  if (!kDown) await_previous_kernel(), admit_next_kernel();
  float2 total = {};
#pragma unroll 1
  for (int nth = warp; nth < kRoutes * kParts; nth += kWarps) {
    const int route = blockIdx.y * kRoutes + nth / kParts, part = nth % kParts;
    const int expert = __ldcg(ids + route), chunks = slabs * kSlabChunks;
    if (u32(expert) >= experts) continue;
    const float share = kDown ? __ldcg(shares + route) : 1;
    const float4 scales = bank.scales(expert, quad), biases = bank.biases(expert, quad);
    const float2 sums = multiply(
        bank.panel(expert, tile / kPanelTiles) + tile % kPanelTiles,
        chunks * part / kParts, chunks * (part + 1) / kParts,
        x + i64(kDown ? route : route / kTopK) * (x_stride / 2), x_width / 2);
    total.x += sums.x * (j ? scales.z : scales.x) * share;
    total.y += sums.y * (j ? scales.w : scales.y) * share;
    if (BIASES && part == 0 && threadIdx.x % 4 == 0) {  // A row's parts and lanes are added up.
      total.x += (j ? biases.z : biases.x) * share;
      total.y += (j ? biases.w : biases.y) * share;
    }
  }
  if (kDown) await_previous_kernel(), admit_next_kernel();

  total = {sum_of_four_lanes(total.x), sum_of_four_lanes(total.y)};
  if (threadIdx.x % 4 == 0) parts[warp][g] = total;
  __syncthreads();
  if (warp > 0 || threadIdx.x % 4) return;
#pragma unroll
  for (int other = 1; other < kWarps; ++other)
    total.x += parts[other][g].x, total.y += parts[other][g].y;
  u16* row = out + i64(blockIdx.y) * out_width;
  const int pair = 2 * quad + j;
  if (!kDown) reinterpret_cast<decltype(activate(total))*>(row)[pair] = activate(total);
  else if (2 * pair < out_width) reinterpret_cast<u32*>(row)[pair] = Value::pack(total.x, total.y);
}
