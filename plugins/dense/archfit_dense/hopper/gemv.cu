// A GEMV with a fused norm, on a 16-bit weight in its stored layout. All sums are float32.
//
// A warp keeps a segment of x in registers. A group has a warp for each segment, and a stage of the
// ring has a row of the weight for each of the block's groups.
#include "approximate.cuh"
#include "segment.cuh"
#include "weight_ring.cuh"

constexpr int kSegments = SEGMENTS, kGroups = GROUPS, kWarps = kSegments * kGroups;
constexpr int kRows = ROWS;              // the most that a block takes
constexpr int kPaired = SWIGLU ? 2 : 1;  // rows for each result: gate and up alternate
constexpr bool kNorms = NORMS;

struct Shared {
  WeightRing<uint4[kGroups][kSegments * kPieces * kWarp], STAGES, kWarps * kWarp> ring;
  float sums[kRows][kSegments], squares[kSegments];
};
static_assert(sizeof(Shared) <= SHARED && kRows <= kPaired * kWarps * kWarp);

inline float add_up(const float (&parts)[kSegments]) {
  float total = 0;
  for (float part : parts) total += part;
  return total;
}

// The gains have their offset added, and the bias has gate and up alternating.
extern "C" __global__ void __launch_bounds__((kWarps + 1) * kWarp, RESIDENT) gemv(
    const uint4* weight, int outputs, int inputs, const uint4* x, const float4* gains, float eps,
    u16* out, const float* bias, float alpha, const u16* residual) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle shows the compiler that this is warp-uniform.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int nth = warp % kSegments, group = warp / kSegments;
  const int width = outputs / kPaired;
  const Range results = even_share(width);
  const int first = results.first, rows = results.count * kPaired, steps = divide_up(rows, kGroups);
  shared.ring.init();
  if (warp == kWarps) {
    return shared.ring.fill(steps, [&](auto& stage, int step, auto copy) {
#pragma unroll
      for (int i = 0, row = step * kGroups; i < kGroups; ++i, ++row) {
        const i64 stored = first + row / kPaired + row % kPaired * width;
        if (row < rows) copy(stage[i], weight + stored * (inputs / 8), 2 * inputs);
      }
    });
  }

  const bool leads = threadIdx.x % kWarp == 0, finishes = threadIdx.x < results.count;
  Segment segment(nth, inputs / 8);
  if (kNorms) segment.load_gains(gains);
  await_previous_kernel();
  const u32 before = residual && finishes ? __ldcg(residual + first + threadIdx.x) : 0;
  const float squares = segment.load_x<kNorms>(x);
  if (kNorms && group == 0 && leads) shared.squares[nth] = squares;
  Cursor<STAGES> at;
#pragma unroll 1
  for (int row = group; row < steps * kGroups; row += kGroups, at.advance()) {
    const float sum = warp_sum(segment.dot(shared.ring.await(at)[group]));
    shared.ring.release_used(at);
    if (leads && row < rows) shared.sums[row][nth] = sum;
  }
  sync_some(1, kWarps * kWarp);
  if (!finishes) return;

  const float scale = kNorms ? inverse_root(__fdividef(add_up(shared.squares), inputs) + eps) : 1;
  float y[kPaired];
#pragma unroll
  for (int i = 0; i < kPaired; ++i) {
    const int row = threadIdx.x * kPaired + i;
    y[i] = add_up(shared.sums[row]) * scale + (bias ? bias[first * kPaired + row] : 0);
  }
  if (kPaired > 1) y[0] *= sigmoid(y[0]) * y[kPaired - 1];
  out[first + threadIdx.x] = VALUE::pack(y[0] * alpha + VALUE::unpack(before).x, 0);
}
