// A GEMV with a fused norm, on a 16-bit weight in its stored layout. All sums are float32.
//
// A warp keeps a segment of x in registers and streams that segment of the weight's rows through a
// ring of its own. A group has a warp for each segment, and a block's groups take its rows in turn.
// The rings are filled before waiting for the previous kernel, which keeps the memory bus busy
// between two products.
#include "approximate.cuh"
#include "segment.cuh"

constexpr int kSegments = SEGMENTS, kGroups = GROUPS, kWarps = kSegments * kGroups;
constexpr int kRows = ROWS;              // the most that a block takes
constexpr int kPaired = SWIGLU ? 2 : 1;  // rows for each result: gate and up alternate
constexpr bool kNorms = NORMS;
constexpr bool kAdmitsEarly = ADMITS_EARLY;  // lets the next kernel start before our own wait

struct Shared {
  Ring rings[kWarps];
  float sums[kRows][kSegments], squares[kSegments];
};
static_assert(sizeof(Shared) <= SHARED && kRows <= kPaired * kWarps * kWarp);

inline float add_up(const float (&parts)[kSegments]) {
  float total = 0;
  for (float part : parts) total += part;
  return total;
}

// The gains have their offset added, and the bias has gate and up alternating.
extern "C" __global__ void __launch_bounds__(kWarps * kWarp, RESIDENT) gemv(
    const uint4* weight, int outputs, int inputs, const uint4* x, const float4* gains, float eps,
    u16* out, const float* bias, float alpha, const u16* residual) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // The shuffle shows the compiler that this is warp-uniform.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int nth = warp % kSegments, group = warp / kSegments;
  const int width = outputs / kPaired, share = width / gridDim.x, spare = width % gridDim.x;
  const int first = blockIdx.x * share + min(blockIdx.x, spare);
  const int results = share + (blockIdx.x < spare), rows = results * kPaired;
  const bool leads = threadIdx.x % kWarp == 0, finishes = threadIdx.x < results;

  Segment segment(shared.rings[warp], nth, inputs / 8);
  const auto fetch = [&](int stage, int row) {
    const i64 stored = first + row / kPaired + row % kPaired * width;
    if (row < rows) segment.fetch(stage, weight + stored * (inputs / 8));
    commit_copies();
  };
  if (kNorms) segment.load_gains(gains);
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) fetch(i, group + i * kGroups);
  if (kAdmitsEarly) admit_next_kernel();
  await_previous_kernel();
  if (!kAdmitsEarly) admit_next_kernel();

  const u32 before = residual && finishes ? __ldcg(residual + first + threadIdx.x) : 0;
  const float squares = segment.load_x<kNorms>(x);
  if (kNorms && group == 0 && leads) shared.squares[nth] = squares;
  Cursor<kStages> at;
#pragma unroll 1
  for (int row = group; row < rows; row += kGroups, at.advance()) {
    await_groups<kStages - 1>();
    const float own = segment.dot(at.stage);
    fetch(at.stage, row + kStages * kGroups);
    const float sum = warp_sum(own);
    if (leads) shared.sums[row][nth] = sum;
  }
  __syncthreads();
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
