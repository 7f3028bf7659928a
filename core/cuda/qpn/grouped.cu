// Either stage of a mixture of experts, for routes that are sorted into groups by expert.
//
// A warp takes one tile for one group, and goes through the parts in turn. So it adds the same
// numbers in the same order as direct.cu does. The warps of a block take neighbouring tiles, and
// find each other's activations in the L1 cache.
#include "group.cuh"
#include "qpn/activations.cuh"
#include "qpn/product.cuh"

constexpr int kGroupRows = GROUP_ROWS;

// Leaves the sums of `count` routes in this warp's part of shared memory.
template <int ROWS>
inline void multiply_group(
    const Matrix& bank, i64 tile, int parts, const u16* x, int routes_per_row, const int* routes,
    int count) {
  const Rows<ROWS> own(x, bank.steps, count, [=](int row) { return routes[row] / routes_per_row; });
#pragma unroll 1
  for (int part = 0; part < parts; ++part) {
    const Sums<ROWS> sums = multiply<READER>(bank, tile, own, part, parts);
    sums.for_each_pair(ROWS, [=](int row, int pair, float2 sum) {
      float2& total = partial(threadIdx.x / kWarp, kGroupRows, row, pair);
      total = (part ? total : float2{}) + sum;
    });
  }
  __syncwarp();
}

// out [routes, tiles * 16] from x [routes / routes_per_row, steps * 32]. The elements of out are
// pairs of outputs, or what the activation makes of them if it `activates`.
extern "C" __global__ void __launch_bounds__(WARPS * kWarp, 3) grouped(
    u32* out, int activates, const u16* x, int routes_per_row, const int* order,
    const Group* groups, int parts, MATRIX_PARAMETERS) {
  const int warp = this_warp(), blocks = divide_up(tiles, WARPS);
  const int nth = blockIdx.x % blocks * WARPS + warp;
  const Group group = groups[blockIdx.x / blocks];
  if (nth >= tiles || !group.count) return;

  const Matrix bank = MATRIX;
  const i64 tile = i64(group.expert) * tiles + nth;
  const int count = group.count, *routes = order + group.first;
  if (count <= 8) multiply_group<8>(bank, tile, parts, x, routes_per_row, routes, count);
  else if (count <= 16) multiply_group<16>(bank, tile, parts, x, routes_per_row, routes, count);
  else multiply_group<kGroupRows>(bank, tile, parts, x, routes_per_row, routes, count);

  const int pair = this_lane() % kPairs;
#pragma unroll 4
  for (int row = this_lane() / kPairs; row < count; row += kWarp / kPairs) {
    const u32 both = bank.outputs(tile, pair, partial(warp, kGroupRows, row, pair));
    const i64 place = (i64(__ldg(routes + row)) * tiles + nth) * kPairs + pair;
    if (activates) reinterpret_cast<Activated*>(out)[place] = ACTIVATION(both);
    else out[place] = both;
  }
}
