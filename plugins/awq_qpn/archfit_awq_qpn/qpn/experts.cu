// The two stages of a mixture of experts. A route is one of a token's `top_k` choices, and has the
// index token * top_k + rank. The grid's first axis is the tile of outputs.
//
// With few tokens a pass serves one route: `w13`, then `w2_and_sum`. With many, routes are sorted
// by expert so that they share passes: `sort_routes`, `w13`, `w2`, then `sum_routes`. Both ways
// add the same numbers in the same order.
#include "product.cuh"

inline bool is_invalid(int id, int experts) { return id < 0 || id >= experts; }

struct Bank {
  Matrix matrix;
  int experts;

  // Computes one part of K of the product with this block's tile of one expert. An id outside the
  // bank gives zeros.
  template <class Reader>
  Sums multiply(int id, const u16* row, int part, int parts) const {
    if (is_invalid(id, experts)) return {};
    const Matrix tile = matrix.from_tile(i64(id) * gridDim.x + blockIdx.x);
    return ::multiply<Reader>(tile, row, part, parts);
  }
};

// A block takes the next 8 routes in `order`, or a single route if `order` is null.
// `routes_per_row` consecutive routes read the same row of x. `finish` gets the index of a pair of
// outputs, and their sums.
template <class Reader, class Finish>
inline void project(
    const Bank& bank, const u16* x, int routes_per_row, const int* ids, const int* order,
    int routes, Finish finish) {
  const int window = order ? kPassRows : 1, parts = blockDim.x / kWarp;
  const int first = blockIdx.y * window, count = min(window, routes - first);
  const auto route_of = [=](int row) { return order ? order[first + row] : first; };

  const int warp = this_warp(), route = route_of(min(own_row(), count - 1)), own_id = ids[route];
  const u16* row = x + i64(route / routes_per_row) * bank.matrix.steps * kStep;
  // Run a pass for each distinct expert, and keep only the rows that are routed to it.
  for (int i = 0, previous = 0; i < count; ++i) {
    const int id = __shfl_sync(kAllLanes, own_id, feeder_of(i));
    if (i && id == previous) continue;
    previous = id;
    const Sums sums = bank.multiply<Reader>(id, row, warp, parts);
    sums.store(partials[warp], __ballot_sync(kAllLanes, id == own_id));
  }
  __syncthreads();

  for (int i = threadIdx.x; i < count * kPairs; i += blockDim.x) {
    const i64 place = (i64(route_of(i / kPairs)) * gridDim.x + blockIdx.x) * kPairs + i % kPairs;
    const float2 sum = add_up(partials, parts, i / kPairs, i % kPairs);
    finish(place, Float16::pack(sum.x, sum.y));
  }
}

// intermediate [routes, tiles * 16] from x [tokens, steps * 32]. A pair of columns is gate and up.
PASS_KERNEL w13(
    u16* intermediate, const u16* x, const int* ids, const int* order, int routes, int top_k,
    const Codes* codes, const Records* records, int steps, int groups, int experts) {
  const Bank bank = {{codes, records, steps, groups}, experts};
  project<W13_READER>(bank, x, top_k, ids, order, routes, [=](i64 place, u32 pair) {
    const float gate = Float16::unpack(pair).x;
    intermediate[place] = Float16::multiply(Float16::pack(gate / (1 + expf(-gate)), 0), pair >> 16);
  });
}

// outputs [routes, tiles * 32] from intermediate [routes, steps * 32].
PASS_KERNEL w2(
    u32* outputs, const u16* intermediate, const int* ids, const int* order, int routes,
    const Codes* codes, const Records* records, int steps, int groups, int experts) {
  const Bank bank = {{codes, records, steps, groups}, experts};
  project<ScalarReader>(
      bank, intermediate, 1, ids, order, routes, [=](i64 at, u32 pair) { outputs[at] = pair; });
}

// Returns a route's weight, or 0 if its id is outside the bank, where the stored weight may be NaN.
inline float share_of(int route, const int* ids, const float* shares, int experts) {
  const float share = shares[route];
  return is_invalid(ids[route], experts) ? 0 : share;
}

inline float2 add_route(float2 total, float share, u32 output) {
  const float2 wide = Float16::unpack(output);
  return {fmaf(share, wide.x, total.x), fmaf(share, wide.y, total.y)};
}

// out [tokens, tiles * 32], with a block for each token and `parts` warps for each of its routes.
// If there are more routes than that leaves room for, they run in several rounds.
PASS_KERNEL w2_and_sum(
    u32* out, const u16* intermediate, const int* ids, const float* shares, int top_k, int parts,
    const Codes* codes, const Records* records, int steps, int groups, int experts) {
  const Bank bank = {{codes, records, steps, groups}, experts};
  const int slots = blockDim.x / kWarp / parts, end = (blockIdx.y + 1) * top_k;
  const int warp = this_warp(), lane = this_lane();
  float2 total = {};
  for (int first = end - top_k; first < end; first += slots) {
    const int count = min(slots, end - first), route = first + warp / parts;
    const float share = lane < count ? share_of(first + lane, ids, shares, experts) : 0;
    if (route < end) {
      const u16* row = intermediate + i64(route) * steps * kStep;
      bank.multiply<ScalarReader>(ids[route], row, warp % parts, parts).store(partials[warp]);
    }
    __syncthreads();
    if (warp == 0) {
      for (int slot = 0; slot < count; ++slot) {
        const float2 sum = add_up(partials + slot * parts, parts, 0, lane % kPairs);
        total = add_route(total, __shfl_sync(kAllLanes, share, slot), Float16::pack(sum.x, sum.y));
      }
    }
    __syncthreads();
  }
  const i64 tile = i64(blockIdx.y) * gridDim.x + blockIdx.x;
  if (threadIdx.x < kPairs) out[tile * kPairs + lane] = Float16::pack(total.x, total.y);
}

// out [tokens, pairs] from outputs [routes, pairs]. The grid's second axis is the token.
extern "C" __global__ void sum_routes(
    u32* out, const u32* outputs, const int* ids, const float* shares, int top_k, int pairs,
    int experts) {
  const int pair = blockIdx.x * blockDim.x + threadIdx.x, token = blockIdx.y;
  if (pair >= pairs) return;
  float2 total = {};
  for (int route = token * top_k; route < (token + 1) * top_k; ++route) {
    const u32 output = outputs[i64(route) * pairs + pair];
    total = add_route(total, share_of(route, ids, shares, experts), output);
  }
  out[i64(token) * pairs + pair] = Float16::pack(total.x, total.y);
}

// order [routes], by id and then by index. A warp counts the routes that go before its own, which
// takes one launch and no atomics, however long the banks are.
extern "C" __global__ void sort_routes(int* order, const int* ids, int routes) {
  const int route = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp;
  if (route >= routes) return;
  const int id = ids[route];
  int before = 0;
  for (int other = this_lane(); other < routes; other += kWarp)
    before += other < route ? ids[other] <= id : ids[other] < id;
  const int place = warp_sum(before);  // exact in float32
  if (this_lane() == 0) order[place] = route;
}
